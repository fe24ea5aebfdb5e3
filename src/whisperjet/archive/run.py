"""A whole job: finding what is left to do, having it done, and reporting."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import Any

import whisperjet
from whisperjet.archive.cluster import Cluster
from whisperjet.archive.job import Job, Outcome
from whisperjet.archive.locations import STDIN, Local, Location, locate
from whisperjet.archive.names import Task, assign_names
from whisperjet.archive.recipe import recipe_of, split_keywords
from whisperjet.archive.sources import find_sources
from whisperjet.archive.store import REPORT, Store, StoreError
from whisperjet.archive.tally import Failure, Tally, failure_report
from whisperjet.errors import OptionError
from whisperjet.progress import SILENT, Progress
from whisperjet.transcribe.subtitles import Layout
from whisperjet.transcribe.writers import DEFAULT_LAYOUT, WRITERS

Name = str | os.PathLike[str]


def transcribe_archive(
    inputs: Name | Iterable[Name],
    output_dir: Name,
    model: Name = "turbo",
    *,
    formats: str | Sequence[str] = "txt",
    layout: Layout = DEFAULT_LAYOUT,
    overwrite: bool = False,
    ray: str | None = None,
    progress: Progress = SILENT,
    watch: Callable[[Tally], None] = lambda tally: None,
    **keywords: Any,
) -> Tally:
    """Transcribes the files, folders and manifests of `inputs`, apart from what `output_dir` holds already.

    `keywords` are those of `load` and of `transcribe`. `ray` is a cluster's address, `auto` or `local`.
    `watch` is called whenever the tally changes. A recording's failure is in the tally; any other is raised.
    """
    formats = (formats,) if isinstance(formats, str) else tuple(formats)
    if not formats or set(formats) - WRITERS.keys():
        raise OptionError(f"formats must be among {', '.join(WRITERS)}, not {formats!r}")
    loading, options = split_keywords({"model": model, **keywords})
    named = [locate(name) for name in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    store, counter = Store(locate(output_dir)), _Counter(watch, progress)
    wanted = _without_outputs(named, store) or named  # `*` takes in what an earlier run wrote.
    if (store.folder / REPORT).address in (location.address for location in wanted):
        raise OptionError(f"this job would replace its input {REPORT}; to retry its files, run the first job again")
    if ray and STDIN in named:
        raise OptionError("Ray's workers can't read standard input")
    cluster = Cluster(ray) if ray else None
    sources = find_sources(wanted, counter.fail)
    if not sources:
        return counter.tally
    counter.tally.files = len(sources)
    with ExitStack() as stack:
        marker = stack.enter_context(store.staged(b""))  # An unwritable folder fails before the work.
        if cluster:
            loading = stack.enter_context(cluster).place(loading)
        job = Job(store, formats, layout, options, recipe_of(loading, options, progress), overwrite)
        stack.push(lambda kind, *_: _report(store, counter.tally.failures, finished=kind is None))
        if not (tasks := list(_unsettled(job, assign_names(sources, store, named), counter))):
            return counter.tally
        if cluster:
            outcomes = cluster.work(job, loading, tasks, marker)
        else:
            loaded = stack.enter_context(whisperjet.load(**loading, progress=progress))
            outcomes = job.work(loaded, tasks, counter.advance)
        counter.begin(tasks)
        for outcome in stack.enter_context(closing(outcomes)):
            counter.add(outcome)
    return counter.tally


def _without_outputs(named: list[Location], store: Store) -> list[Location]:
    prefix = store.folder.address.rstrip("/") + "/"
    inside = {each: each.address.removeprefix(prefix) for each in named if each.address.startswith(prefix)}
    written = store.written(inside.values()) if inside else set()
    return [location for location in named if inside.get(location) not in written]


def _unsettled(job: Job, tasks: Iterator[Task], counter: "_Counter") -> Iterator[Task]:
    """An object store answers slowly, but many requests at once."""
    with ThreadPoolExecutor(16) as threads:
        each: Any = map if isinstance(job.store.folder, Local) else threads.map
        while some := list(islice(tasks, 256)):
            for task, outcome in zip(some, each(job.settle, some), strict=True):
                if outcome:
                    counter.add(outcome)
                else:
                    yield task


def _report(store: Store, failures: list[Failure], finished: bool) -> None:
    if failures:
        with suppress(*(() if finished else (StoreError, OSError))):
            store.write(REPORT, failure_report(failures))
    elif finished:
        store.remove(REPORT)


class _Counter:
    def __init__(self, watch: Callable[[Tally], None], progress: Progress) -> None:
        self.tally, self._watch, self._progress = Tally(), watch, progress
        self._bytes = self._bytes_done = 0

    def begin(self, tasks: list[Task]) -> None:
        self._bytes, self._bytes_done = sum(task.source.stamp.size for task in tasks), 0
        self.tally.started = time.monotonic()
        self._watch(self.tally)

    def fail(self, failure: Failure) -> None:
        self.tally.failures.append(failure)
        self._watch(self.tally)

    def advance(self, task: Task, share: float) -> None:
        self.tally.share = (self._bytes_done + share * task.source.stamp.size) / self._bytes if self._bytes else 0
        self._watch(self.tally)

    def add(self, outcome: Outcome) -> None:
        tally, source = self.tally, outcome.task.source
        setattr(tally, outcome.state, getattr(tally, outcome.state) + 1)
        tally.seconds += outcome.seconds
        tally.edited += outcome.edited
        if outcome.problem:
            tally.failures.append(Failure.of(source.location, outcome.problem))
        elif outcome.silent:
            self._progress.note(str(Failure.of(source.location, "no speech was found")))
        self._bytes_done += source.stamp.size
        self.advance(outcome.task, 0)
