"""In-flight batching: windows join and leave between steps. No threads here; `Engine` calls `tick`."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

from whisperjet.engine.batch import Batch, Place
from whisperjet.engine.jobs import Features, Job, Load
from whisperjet.engine.pages import CrossPool, PageTable
from whisperjet.engine.rules import Choices
from whisperjet.engine.runner import Encoding, Runner
from whisperjet.errors import DeviceError, OptionError


class Scheduler:
    """Admits urgent jobs, then from the flow with the fewest windows in flight, then in order of arrival.

    So a long recording delays a short one by about one window. With `static`, it waits for the batch to drain.
    """

    def __init__(self, runner: Runner, n_text_ctx: int, batch_size: int | None = None, static: bool = False) -> None:
        self.capacity = replace(
            runner.capacity,
            windows=min(batch_size or runner.capacity.batch or runner.capacity.windows, runner.capacity.windows),
        )
        self.cross = CrossPool(self.capacity.positions)
        self.pages = PageTable(self.capacity.pages, self.capacity.page_size, n_text_ctx)
        self._runner, self._static = runner, static
        self._unreserved = self.capacity.pages
        self._waiting: deque[Job] = deque()
        self._encoding: list[Job] = []
        self._encoder: Iterator[str | None] = iter(())
        self._searching: dict[Job, None] = {}
        self._shares: Counter[object] = Counter()
        self._draining = False
        self.cancellations = False
        """Any thread may set this, to have cancelled jobs looked for."""

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._encoding or self._searching)

    @property
    def encoding(self) -> bool:
        return bool(self._encoding)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def in_flight(self) -> int:
        return len(self.cross)

    def add(self, job: Job) -> None:
        self._resume(job, None)

    def tick(self) -> None:
        """A slice of encoding, a step of decoding, or both. Encoding comes first, since full batches are cheapest."""
        if self.cancellations:
            self._drop_cancelled()
        if not self._encoding:
            self._admit()
        if self._encoding and not self._steps_come_first():
            self._encode()
            if self._static or not self.capacity.concurrent:
                return
        if self._searching:
            self._step()

    def abandon(self, error: BaseException) -> None:
        for job in (*self._waiting, *self._encoding, *self._searching):
            self._end(job, error=error)
        self._waiting.clear()
        self._encoding, self._encoder = [], iter(())

    def _steps_come_first(self) -> bool:
        """Whether the encode would only hold up a job that deserves the device more."""
        if self._static or self.capacity.concurrent or any(job.urgent for job in self._encoding):
            return False
        bulk, flows = not any(job.leading for job in self._encoding), {job.flow for job in self._encoding}
        return any(job.urgent or (bulk and job.leading and job.flow not in flows) for job in self._searching)

    def _drop_cancelled(self) -> None:
        self.cancellations = False
        for job in (*self._waiting, *self._searching):
            if job.future.cancelled():
                self._end(job)
        self._waiting = deque(job for job in self._waiting if job.wish is not None)
        if all(job.future.cancelled() for job in self._encoding):
            self._end_encoding(None)

    def _admit(self) -> None:
        self._draining &= bool(self._searching)
        windows, room = list[Encoding](), self.capacity.encode_positions
        while self._waiting and not self._draining and len(self.cross) < self.capacity.windows:
            job = min(self._waiting, key=lambda job: (not job.urgent, self._shares[job.flow]))
            source, pages = job.wish.source, self._pages_for(job.wish)
            if pages > self._unreserved or (windows and source.length > room):
                break
            leading = not self._shares[job.flow]
            spare = 0 if leading or job.urgent else self.capacity.spare
            if (extent := self.cross.allocate(source.length, spare)) is None:
                break
            self._waiting.remove(job)
            job.extent, job.reserved, job.leading = extent, pages, leading
            self._shares[job.flow] += 1
            self._unreserved -= pages
            if isinstance(source, Features):
                windows.append(Encoding(*source, extent))
                self._encoding.append(job)
                room -= source.length
            else:
                self._fill(job)
        if windows:
            self._encoder = self._runner.encode(windows)

    def _pages_for(self, load: Load) -> int:
        return load.sequences * -(-load.tokens // self.capacity.page_size)

    def _fill(self, job: Job) -> None:
        started = perf_counter()
        try:
            job.wish.source.fill(self._runner, job.extent)
        except Exception as error:
            self._end(job, error=error)
        else:
            job.timings.cross += perf_counter() - started
            self._resume(job, job.extent)

    def _encode(self) -> None:
        started = perf_counter()
        try:
            stage = next(self._encoder, "done")
        except Exception as error:
            return self._end_encoding(error)
        share = (perf_counter() - started) / len(self._encoding)
        for job in self._encoding:
            vars(job.timings)["cross" if stage == "cross" else "encoder"] += share
        if stage == "done":
            encoded, self._encoding = self._encoding, []
            for job in encoded:
                self._resume(job, job.extent)
        return None

    def _end_encoding(self, error: Exception | None) -> None:
        for job in self._encoding:
            self._end(job, error=error)
        self._encoding, self._encoder = [], iter(())

    def _step(self) -> None:
        self._draining = self._static
        started, batch, members = perf_counter(), Batch(self.pages), list[tuple[Job, Place]]()
        for job in self._searching:
            if job.extent and len(batch.tokens) + len(job.wish.feed.tokens) <= self.capacity.rows:
                members.append((job, batch.add(job.wish.feed, job.sequences, job.extent)))
        try:
            choices = Choices(self._runner.step(batch.step(), batch.observe))
        except Exception as error:
            for job, _ in members:
                self._end(job, error=error)
            return
        per_token = (perf_counter() - started) / len(batch.tokens)
        for job, place in members:
            vars(job.timings)[job.wish.stage] += per_token * len(job.wish.feed.tokens)
            self._advance(job, choices, place)

    def _advance(self, job: Job, choices: Choices, place: Place) -> None:
        if choices.broken and choices.broken.intersection(range(place.row, place.row + len(job.wish.feed.outputs))):
            cause = "every token is suppressed, or the arithmetic overflowed (try float32 or bfloat16)"
            self._end(job, error=DeviceError(f"the decoder gave no usable score: {cause}"))
        elif (parents := job.wish.advance(choices, place)) is not None:
            job.sequences = self.pages.branch(job.sequences, parents)
            if not parents:
                self._resume(job, None)

    def _resume(self, job: Job, answer: Any) -> None:
        if job.future.cancelled():
            return self._end(job)
        try:
            job.wish = job.script.send(answer)
        except StopIteration as stop:
            return self._end(job, stop.value)
        except Exception as error:
            return self._end(job, error=error)
        if isinstance(job.wish, Load):
            return self._queue(job)
        job.sequences, self._searching[job] = [self.pages.start()], None
        return None

    def _queue(self, job: Job) -> None:
        """A job that has begun goes to the front."""
        begun = job.extent is not None
        self._release(job)
        if self._pages_for(job.wish) > self.capacity.pages:
            self._end(job, error=OptionError(f"memory is too small for {job.wish.sequences} beams of one window"))
        elif begun:
            self._waiting.appendleft(job)
        else:
            self._waiting.append(job)

    def _release(self, job: Job) -> None:
        self._searching.pop(job, None)
        job.sequences = self.pages.branch(job.sequences, [])
        if job.extent:
            self.cross.free(job.extent)
            self._shares[job.flow] -= 1
            if not self._shares[job.flow]:
                del self._shares[job.flow]
        self._unreserved += job.reserved
        job.extent, job.reserved = None, 0

    def _end(self, job: Job, result: Any = None, error: BaseException | None = None) -> None:
        self._release(job)
        job.wish = None
        job.settle(result, error)
