"""What a form asks for: OpenAI's fields, and every one of `Options`. Each is honoured or refused."""

import difflib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import FormData, UploadFile

from whisperjet.options import Options
from whisperjet.serve.refusals import FieldError, unknown_model
from whisperjet.serve.service import Service
from whisperjet.transcribe.writers import WRITERS

Format = Literal["json", "text", "srt", "vtt", "verbose_json"]

_OPTIONS = {option.name: option.type for option in fields(Options) if option.name != "task"}
"""The endpoint gives the task."""
_TYPES: dict[str, Any] = _OPTIONS | {
    "model": str,
    "response_format": Format,
    "stream": bool,
    "timestamp_granularities": Sequence[Literal["word", "segment"]],
    "keywords": Sequence[str],
    "languages": Sequence[str],
    "chunking_strategy": Literal["auto"],  # Cutting at pauses is what every request gets.
    "chunking_strategy[type]": Literal["server_vad"],
    "allow_damage": bool,
    "downloads": Sequence[Literal[*WRITERS]],  # type: ignore[valid-type]
}
_ADAPTERS = {name: TypeAdapter[Any](kind) for name, kind in _TYPES.items()}
_TEXT = {name for name, kind in _TYPES.items() if str in (kind, *get_args(kind))}
_LISTS = {"timestamp_granularities", "keywords", "languages", "downloads", "suppress_tokens"}
_UNSUPPORTED = {
    "include": "there are no log probabilities by token; verbose_json has them by segment and by word",
    "known_speaker_names": "Whisper doesn't tell speakers apart",
    "known_speaker_references": "Whisper doesn't tell speakers apart",
    "chunking_strategy": "voice detection has no settings",
    "task": "use /v1/audio/transcriptions or /v1/audio/translations",
}


@dataclass(frozen=True)
class Order:
    upload: UploadFile
    options: Options
    format: Format
    stream: bool
    segments: bool
    """Whether verbose_json lists them."""
    allow_damage: bool
    downloads: Sequence[str]


def read_order(form: FormData, task: str, service: Service) -> Order:
    if not isinstance(upload := form.get("file"), UploadFile):
        raise FieldError("file", "file is missing: attach the recording under that name", "missing_required_parameter")
    given = _values(form)
    if not service.serves(given.get("model", service.name)):
        raise unknown_model(given["model"], service.name)
    format, granularities = given.get("response_format", "json"), given.get("timestamp_granularities", ["segment"])
    _check_format(format, given)
    return Order(
        upload,
        service.options(task=task, **_overrides(given)),
        format,
        given.get("stream", False),
        "segment" in granularities,
        given.get("allow_damage", False),
        given.get("downloads", ()),
    )


def _check_format(format: Format, given: dict[str, Any]) -> None:
    needs = {
        "timestamp_granularities": ("verbose_json",),
        "word_timestamps": ("verbose_json", "srt", "vtt"),
        "downloads": ("verbose_json", "json"),
    }
    for name, formats in needs.items():
        if given.get(name) and format not in formats:
            raise FieldError(name, f"{name} needs response_format {' or '.join(formats)}")


def _overrides(given: dict[str, Any]) -> dict[str, Any]:
    overrides = {name: value for name, value in given.items() if name in _OPTIONS}
    if overrides.get("temperature") == 0:
        del overrides["temperature"]  # To OpenAI it means starting at 0 and falling back.
    if len(languages := given.get("languages", ())) > 1:
        raise FieldError("languages", "languages must hold one, or none to detect it")
    synonyms = {
        ("languages", "language"): languages and languages[0],
        ("keywords", "hotwords"): given.get("keywords"),
        ("timestamp_granularities", "word_timestamps"): "word" in given.get("timestamp_granularities", ()),
        ("chunking_strategy", "vad"): "chunking_strategy" in given or "chunking_strategy[type]" in given,
    }
    for (theirs, ours), value in synonyms.items():
        if value and overrides.setdefault(ours, value) != value:
            raise FieldError(theirs, f"{theirs} and {ours} disagree; send only one")
    return overrides


def _values(form: FormData) -> dict[str, Any]:
    """A list is a repeated field, with or without `[]` after its name. An empty field counts as left out."""
    texts, listed = defaultdict[str, list[str]](list), set(_LISTS)
    for key, text in form.multi_items():
        if isinstance(text, str) and text:
            texts[name := key.removesuffix("[]")].append(text)
            listed |= {name} if name != key or len(texts[name]) > 1 else set()
    return {name: _value(name, items, name in listed) for name, items in texts.items()}


def _value(name: str, texts: list[str], listed: bool) -> Any:
    if name not in _TYPES:
        raise _unknown(name)
    try:
        if name not in _TEXT and len(texts) == 1 and texts[0].startswith(("[", "null")):
            return _ADAPTERS[name].validate_python(json.loads(texts[0]))
        return _ADAPTERS[name].validate_python(texts if listed else texts[0])
    except ValidationError as error:
        raise FieldError(name, f"{name} is invalid: {error.errors()[0]['msg']}") from None
    except (ValueError, RecursionError):
        raise FieldError(name, f"{name} is invalid: it starts as JSON does, but isn't JSON") from None


def _unknown(name: str) -> FieldError:
    name = name[:100]
    if reason := _UNSUPPORTED.get(name.partition("[")[0]):
        return FieldError(name, f"{name} is not supported: {reason}", "unsupported_parameter")
    close = difflib.get_close_matches(name.partition("[")[0], _TYPES, n=1)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    return FieldError(name, f"unknown field {name!r}{hint}", "unknown_parameter")
