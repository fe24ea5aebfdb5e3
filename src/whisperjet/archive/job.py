"""A job's description, and the routine that carries out its tasks in this process or on a Ray worker."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from whisperjet.archive.locations import Local, Location
from whisperjet.archive.names import Task
from whisperjet.archive.reading import damage_problem, share_done, transcribe_each
from whisperjet.archive.store import HIDDEN, Output, Record, Store, digest, stem_key
from whisperjet.archive.tally import Failure
from whisperjet.errors import AudioError
from whisperjet.results import Result
from whisperjet.transcribe.subtitles import Layout
from whisperjet.transcribe.writers import render

if TYPE_CHECKING:
    from whisperjet.model import Model


@dataclass(frozen=True, slots=True)
class Outcome:
    task: Task
    state: str
    """`transcribed`, `skipped` or `failed`."""
    problem: str | None = None
    seconds: float = 0.0
    edited: bool = False
    silent: bool = False

    @classmethod
    def failed(cls, task: Task, error: Exception) -> "Outcome":
        return cls(task, "failed", Failure.of(task.source.location, error).problem)


@dataclass
class _Review:
    record: Record | None
    due: dict[str, bytes | None] = field(default_factory=dict)
    """The formats to write, each with what its file holds now."""
    doubtful: set[str] = field(default_factory=set)
    """Those of them that are either cut off or corrected, which only the transcript can tell."""
    edited: bool = False


@dataclass(frozen=True)
class Job:
    store: Store
    formats: tuple[str, ...]
    layout: Layout
    options: dict[str, Any]
    recipe: str
    """Differs whenever the model's weights, its precision or the options do."""
    overwrite: bool = False

    def settle(self, task: Task) -> Outcome | None:
        """The outcome of a task that needs no model, because it is done or can't be."""
        try:
            review = self._review(task)
        except OSError as error:
            return Outcome.failed(task, error)
        if review.due or not review.record:
            return None
        return Outcome(task, "skipped", damage_problem(review.record.damage), edited=review.edited)

    def work(
        self, model: "Model", tasks: Iterable[Task], advance: Callable[[Task, float], None] = lambda *_: None
    ) -> Generator[Outcome, None, None]:
        """`advance` is told what share of a recording is done."""
        settled = deque[Outcome]()

        def still_due() -> Iterator[tuple[Task, Location]]:
            for task in tasks:  # An earlier attempt, or another job, may have done some by now.
                if outcome := self.settle(task):
                    settled.append(outcome)
                else:
                    yield task, task.source.location

        with closing(transcribe_each(model, still_due(), self.options)) as transcriptions:
            for task, transcription in transcriptions:
                try:
                    for _ in transcription:
                        advance(task, share_done(transcription))
                    self._commit(task, result := transcription.result())
                    problem = damage_problem(result.damage)
                    yield Outcome(task, "transcribed", problem, result.duration, silent=not result.text)
                except (AudioError, OSError) as error:
                    yield Outcome.failed(task, error)
                while settled:
                    yield settled.popleft()
        yield from settled

    def _origin(self, task: Task, format: str) -> str:
        return digest(repr([self.recipe, *task.source.stamp, self.layout if format in ("srt", "vtt") else None]))

    def _review(self, task: Task) -> _Review:
        """Raises FileExistsError rather than lose what the job did not write."""
        # In the reverse order of writing, so that what another job commits meanwhile is never seen without its record.
        files = {format: self.store.read(f"{task.stem}.{format}") for format in self.formats}
        review = _Review(self.store.read_record(task.owner, stem_key(task.stem)))
        for format, data in files.items():
            made = review.record.outputs.get(format) if review.record else None
            found, current = digest(data or b""), made and made.origin == self._origin(task, format)
            if data is not None and made and current and found == made.content:
                continue
            if not data or self.overwrite or (made and found in (made.content, made.replaces)):
                review.due[format] = data
            elif not (made and current):
                why = "was edited, and is now out of date" if made else f"has no record in {HIDDEN}"
                raise FileExistsError(f"{self.store.folder / task.stem}.{format} {why}: move it, or use --overwrite")
            elif len(data) < made.size and not data.endswith(b"\n") and found != made.edit:
                review.due[format] = data
                review.doubtful.add(format)
            else:
                review.edited = True
        return review

    def _commit(self, task: Task, result: Result) -> None:
        review, source = self._review(task), task.source
        outputs, files = dict(review.record.outputs) if review.record else {}, {}
        for format, old in review.due.items():
            data = render(result, format, self.layout, str(source.location)).encode(errors="backslashreplace")
            if old and format in review.doubtful and not _is_cut_off(old, data, format):
                outputs[format] = outputs[format]._replace(edit=digest(old))
            else:
                outputs[format] = Output(self._origin(task, format), digest(data), len(data), digest(old or b""))
                files[f"{task.stem}.{format}"] = data
        path = source.location.path if isinstance(source.location, Local) else None
        self.store.write_record(task.owner, Record(task.stem, source.name, path, source.stamp, result.damage, outputs))
        for name, data in files.items():
            self.store.write(name, data)


def _is_cut_off(old: bytes, whole: bytes, format: str) -> bool:
    """Someone who deletes the last lines may take the newline before them too, so those don't count."""
    if format != "json":
        return whole.startswith(old) and not whole.startswith(old + b"\n")
    try:
        json.loads(old)  # It holds timings and the recording's path, so it can't be compared with a new one.
    except ValueError:
        return True
    return False
