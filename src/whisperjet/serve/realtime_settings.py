"""A realtime session's settings, in OpenAI's shape. Each is honoured or refused."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from whisperjet.audio.raw import RawFormat
from whisperjet.audio.turns import LONGEST_PAUSE, Pacing
from whisperjet.options import Options
from whisperjet.serve.limits import FIELD_BYTES
from whisperjet.serve.refusals import FieldError, unknown_model
from whisperjet.serve.service import Service
from whisperjet.transcribe.listener import RECORDINGS_ONLY
from whisperjet.transcribe.writers import WRITERS

_FORMATS = {
    "audio/pcm": RawFormat("s16le", 24_000),
    "audio/pcmu": RawFormat("mulaw", 8000),
    "audio/pcma": RawFormat("alaw", 8000),
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, str_max_length=FIELD_BYTES)


class _Format(_Strict):
    type: Literal[*_FORMATS] = "audio/pcm"  # type: ignore[valid-type]
    rate: int | None = None


class _Transcription(_Strict):
    model: str | None = None
    language: str | None = None
    languages: list[str] | None = Field(default=None, max_length=1)
    prompt: str | None = None
    keywords: list[str] | None = None
    delay: None = None


class _ServerVad(_Strict):
    type: Literal["server_vad"] = "server_vad"
    threshold: float = Field(default=Pacing.threshold, ge=0, le=1)
    prefix_padding_ms: int = Field(default=round(1000 * Pacing.lead_in), ge=0, le=1000 * LONGEST_PAUSE)
    silence_duration_ms: int = Field(default=round(1000 * Pacing.pause), ge=0, le=1000 * LONGEST_PAUSE)
    create_response: Literal[False] | None = None
    interrupt_response: Literal[False] | None = None
    idle_timeout_ms: None = None


class _Input(_Strict):
    format: _Format = _Format()
    transcription: _Transcription = _Transcription()
    turn_detection: _ServerVad | None = _ServerVad()
    noise_reduction: None = None


class _Audio(_Strict):
    input: _Input = _Input()


class _Extras(_Strict):
    """What OpenAI's protocol lacks."""

    partials: bool = False
    segments: bool = False
    word_timestamps: bool = False
    downloads: list[Literal[*WRITERS]] = []  # type: ignore[valid-type]


class Settings(_Strict):
    type: Literal["transcription"] = "transcription"
    audio: _Audio = _Audio()
    include: list[str] | None = Field(default=None, max_length=0)
    whisperjet: _Extras = _Extras()

    def updated(self, changes: object) -> "Settings":
        """What `changes` leaves out stays as it is."""
        if not isinstance(changes, dict):
            raise FieldError("session", "session must be an object", "missing_required_parameter")
        try:
            return Settings.model_validate(_merged(self.model_dump(), changes))
        except ValidationError as error:
            fault = error.errors()[0]
        param = ".".join(map(str, ("session", *fault["loc"])))[:200]
        if fault["type"] == "extra_forbidden":
            raise FieldError(param, f"{param} is unknown in a transcription session", "unknown_parameter")
        if fault["type"] == "none_required" or param == "session.include":
            raise FieldError(param, f"{param} is not supported; leave it out", "unsupported_parameter")
        raise FieldError(param, f"{param} is invalid: {fault['msg']}")

    def describe(self, served: str) -> dict[str, Any]:
        description = self.model_dump()
        description["audio"]["input"]["transcription"]["model"] = self.audio.input.transcription.model or served
        if (format := self.audio.input.format).type == "audio/pcm":
            description["audio"]["input"]["format"]["rate"] = _FORMATS[format.type].rate
        return description

    def raw_format(self) -> RawFormat:
        given = self.audio.input.format
        if given.rate not in (None, rate := _FORMATS[given.type].rate):
            raise FieldError("session.audio.input.format.rate", f"{given.type} must be at {rate} Hz, not {given.rate}")
        return _FORMATS[given.type]

    def pacing(self) -> Pacing:
        vad = self.audio.input.turn_detection or _ServerVad()
        return Pacing(vad.silence_duration_ms / 1000, vad.prefix_padding_ms / 1000, vad.threshold)

    def options(self, service: Service) -> Options:
        given = self.audio.input.transcription
        if given.model and not service.serves(given.model):
            raise unknown_model(given.model, service.name)
        if given.language and given.languages:
            raise FieldError("session.audio.input.transcription.languages", "send language or languages, not both")
        overrides = {
            "language": given.languages[0] if given.languages else given.language,
            "prompt": given.prompt,
            "hotwords": given.keywords,
            "word_timestamps": self.whisperjet.word_timestamps,
        }
        # The server's settings for whole recordings have nothing to apply to.
        whole = {name: getattr(Options, name) for name in RECORDINGS_ONLY}
        return replace(service.options(**{name: value for name, value in overrides.items() if value}), **whole)


def _merged(old: Any, new: Any) -> Any:
    """An object of another `type` starts afresh."""
    if not (isinstance(old, dict) and isinstance(new, dict)) or new.get("type", old.get("type")) != old.get("type"):
        return new
    return old | {name: _merged(old.get(name), value) for name, value in new.items()}
