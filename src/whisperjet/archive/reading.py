"""Many recordings, from anywhere, through one model's batch."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from whisperjet.archive.locations import Location

if TYPE_CHECKING:
    from whisperjet.model import Model
    from whisperjet.transcribe.transcription import Transcription

T = TypeVar("T")


def transcribe_each(
    model: "Model", items: Iterable[tuple[T, Any]], options: dict[str, Any]
) -> Generator[tuple[T, "Transcription"], None, None]:
    """`stream_many` for (label, audio) pairs, where audio may also be a `Location`."""
    labels = deque[T]()

    def recordings() -> Iterator[Any]:
        for label, audio in items:
            labels.append(label)
            with audio.audio() if isinstance(audio, Location) else nullcontext(audio) as opened:
                yield opened

    transcriptions: Any = model.stream_many(recordings(), **options)
    with closing(transcriptions):
        for transcription in transcriptions:
            yield labels.popleft(), transcription


def share_done(transcription: "Transcription") -> float:
    expected = transcription.expected_duration
    return min(transcription.position / expected, 0.999) if expected else 0.0


def damage_problem(damage: str | None) -> str | None:
    return damage and f"{damage}; the transcript holds what could be read"
