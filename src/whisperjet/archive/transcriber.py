"""Transcription as one step of the user's own Ray Data pipeline."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import whisperjet
from whisperjet.archive.locations import locate
from whisperjet.archive.reading import damage_problem, transcribe_each
from whisperjet.archive.recipe import split_keywords
from whisperjet.errors import AudioError, OptionError
from whisperjet.results import Result


class Transcriber:
    """A class for `map_batches`. Concurrent calls share one engine's batch.

    `column` holds paths, URLs, encoded bytes or 16 kHz arrays; by default it is `bytes`, or else `path`. Audio is
    dropped from the rows, and `text`, `language`, `duration`, `segments` and `error` are added.
    `keywords` are those of `load` and of `transcribe`.
    """

    def __init__(self, model: str | os.PathLike[str] = "turbo", column: str | None = None, **keywords: Any) -> None:
        loading, self._options = split_keywords({"model": model, **keywords})
        self._column, self._model = column, whisperjet.load(**{"threads": _reserved_cpus(), **loading})

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        column = self._column or ("bytes" if "bytes" in batch else "path")
        if column not in batch:
            raise OptionError(f"there is no column {column!r}; set column to one of {', '.join(batch)}")
        recordings = [locate(audio) if isinstance(audio, str) else audio for audio in batch[column]]
        rows = []
        for _, transcription in transcribe_each(self._model, enumerate(recordings), self._options):
            try:
                rows.append(_row(transcription.result()))
            except AudioError as error:
                rows.append(_row(Result((), None, 0.0)) | {"error": str(error)})
        named = any(isinstance(audio, str) for audio in batch[column])
        kept = {name: values for name, values in batch.items() if name != column or named}
        return kept | {name: [row[name] for row in rows] for name in _row(Result((), None, 0.0))}


def _row(result: Result) -> dict[str, Any]:
    """Text is empty rather than None, so that a column has one type in every batch."""
    segments = [
        {"text": each.text, "start": each.start, "end": each.end, "words": list(map(asdict, each.words))}
        for each in result.segments
    ]
    return {
        "text": result.text,
        "language": result.language or "",
        "duration": result.duration,
        "segments": segments,
        "error": damage_problem(result.damage) or "",
    }


def _reserved_cpus() -> int | None:
    """Ray sets this to the `num_cpus` of an actor, which would otherwise take every core of its node."""
    count = os.environ.get("OMP_NUM_THREADS", "")
    return int(count) or None if count.isdecimal() else None
