"""What the engine is asked to do.

A job is a *script*: a generator that runs on the engine's thread. It yields a `Load` to get a window into the cross
cache, then any number of searches over that window, and perhaps another `Load`. What it returns is the job's result.
"""

from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from whisperjet.engine.batch import Search
from whisperjet.engine.pages import Sequence
from whisperjet.engine.runner import Extent, Observer, Runner
from whisperjet.folding import Fold
from whisperjet.results import Timings


class Features(NamedTuple):
    """A window to encode."""

    features: Any
    fold: Fold

    @property
    def length(self) -> int:
        return len(self.fold)


class States(NamedTuple):
    """Encoder output from anywhere."""

    states: np.ndarray
    bias: np.ndarray
    observe: Observer | None = None

    @property
    def length(self) -> int:
        return len(self.states)

    def fill(self, runner: Runner, extent: Extent) -> None:
        runner.project(self.states, self.bias, extent, self.observe)


class Saved(NamedTuple):
    """A cross cache that a script saved."""

    cache: Any
    length: int

    def fill(self, runner: Runner, extent: Extent) -> None:
        runner.restore(self.cache, extent)


class Load(NamedTuple):
    """Is answered with the window's `Extent`. Pages for the worst case are set aside, so no search is ever evicted."""

    source: Features | States | Saved
    sequences: int = 1
    tokens: int = 1
    """The longest that a sequence gets, with its prompt."""


T = TypeVar("T")
Script = Generator[Load | Search, Any, T]


@dataclass(eq=False)
class Job:
    script: Script[Any]
    timings: Timings
    urgent: bool = False
    """Someone is waiting as they speak, so it goes before the rest."""
    flow: object = None
    """The call that it belongs to. Calls share the batch evenly."""
    leading: bool = False
    """Whether it was admitted while its flow had nothing in flight, as a short request always is."""
    future: Future[Any] = field(default_factory=Future)
    wish: Any = None
    """What the script last yielded."""
    extent: Extent | None = None
    reserved: int = 0
    sequences: list[Sequence] = field(default_factory=list)

    def settle(self, result: Any = None, error: BaseException | None = None) -> None:
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            self.future.set_exception(error) if error else self.future.set_result(result)
        self.script.close()
