"""A loaded model: whole transcriptions, and each stage alone."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, Literal, Self, TypeVar, overload

import numpy as np

from whisperjet import folding, stages
from whisperjet.audio.decode import AudioSource
from whisperjet.audio.mel import log_mel
from whisperjet.audio.turns import Pacing
from whisperjet.checkpoint import Checkpoint
from whisperjet.dims import POSITION_SECONDS
from whisperjet.engine.engine import Engine
from whisperjet.engine.runner import Runner
from whisperjet.errors import OptionError, WhisperjetError
from whisperjet.options import Options
from whisperjet.results import Result, Timings
from whisperjet.stages import Memory
from whisperjet.transcribe.listener import Lane
from whisperjet.transcribe.live import Live
from whisperjet.transcribe.plan import Plan
from whisperjet.transcribe.readers import Readers, start_one
from whisperjet.transcribe.transcription import Transcription
from whisperjet.transcribe.window import WindowTask

T = TypeVar("T")


class Model:
    """Safe to call from many threads: all their windows share one batch. `Options` lists the keywords."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        runner: Runner,
        batch_size: int | None = None,
        static_batches: bool = False,
        precision: str | None = None,
    ) -> None:
        self.checkpoint, self.dims, self.description = checkpoint, checkpoint.dims, runner.description
        self.precision = precision or checkpoint.precision
        self.engine = Engine(runner, checkpoint.dims.n_text_ctx, batch_size, static_batches)
        self.lane = Lane(self.engine)
        self._identity = object()
        self.close = weakref.finalize(self, self.engine.close)
        """Stops the engine's threads. Work in progress fails."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def transcribe(self, audio: AudioSource, **options: Any) -> Result:
        return self.stream(audio, **options).result()

    def stream(self, audio: AudioSource, **options: Any) -> Transcription:
        """Starts at once, and gives segments as they are ready."""
        return start_one(self.engine, self._plan(options), audio, self)

    @overload
    def transcribe_many(
        self, recordings: Iterable[AudioSource], *, errors: Literal["raise"] = "raise", **options: Any
    ) -> Iterator[Result]: ...

    @overload
    def transcribe_many(
        self, recordings: Iterable[AudioSource], *, errors: Literal["return"], **options: Any
    ) -> Iterator[Result | WhisperjetError]: ...

    def transcribe_many(
        self, recordings: Iterable[AudioSource], *, errors: str = "raise", **options: Any
    ) -> Iterator[Result | WhisperjetError]:
        """Lazy, and in input order. With `errors="return"` a bad recording's error takes its result's place."""
        if errors not in ("raise", "return"):
            raise OptionError(f"errors must be 'raise' or 'return', not {errors!r}")
        return _results(self.stream_many(recordings, **options), errors == "return")

    def stream_many(self, recordings: Iterable[AudioSource], **options: Any) -> Iterator[Transcription]:
        """`recordings` is read from another thread, a little ahead. Closing the iterator cancels what is left."""
        if isinstance(recordings, str | bytes | os.PathLike) or hasattr(recordings, "read"):
            raise OptionError("this takes a list or iterator of recordings; for one, use transcribe or stream")
        return iter(Readers(self.engine, self._plan(options), recordings, self))

    def live(
        self,
        chunks: Iterable[bytes | np.ndarray],
        sample_rate: int | None = None,
        *,
        channels: int | None = None,
        pause: float = Pacing.pause,
        partials: bool = True,
        **options: Any,
    ) -> Live:
        """Transcribes audio as it arrives: arrays, or bytes of 16-bit PCM or of a WAV stream.

        It is mono at 16 kHz unless the arguments or a WAV header say otherwise. `pause` seconds end a turn.
        """
        from whisperjet.audio.raw import read_chunks

        blocks = read_chunks(chunks, sample_rate, channels)
        return Live(self.lane, self._plan(options), blocks, Pacing(pause), partials, self)

    def log_mel(self, audio: AudioSource) -> np.ndarray:
        """float32 [n_mels, 3000], of up to 30 s."""
        return log_mel(stages.read_window(audio), self.dims.n_mels)

    def encode(self, mel: Any) -> np.ndarray:
        """float32 [1500, width]. Fewer frames give fewer positions, as `padding="none"` does."""
        features = stages.checked_features(mel, self.dims)
        return self.engine.call(lambda: self.engine.runner.states(features, folding.unpadded(features.shape[1] // 2)))

    def cross(self, states: Any) -> Memory:
        """The cross-attention cache for encoder output from any runtime. It can be decoded many times."""
        saved = _wait(self.engine.submit(stages.project(self.engine.runner, stages.checked_states(states, self.dims))))
        return Memory(saved, self.dims, self._identity)

    def decode(self, memory: Memory, **options: Any) -> Result:
        stages.check_memory(memory, self.dims, self._identity)
        stages.refuse_audio_options(options)
        plan, timings = self._plan(options), Timings()
        task = WindowTask(plan, self.engine.runner, timings, plan.language)
        outcome = _wait(self.engine.submit(task.stored(memory.saved), timings))
        detection, duration = outcome.detection, memory.saved.length * POSITION_SECONDS
        language, probabilities = (detection.language, detection.probabilities) if detection else (plan.language, {})
        return Result(tuple(outcome.segments), language, duration, probabilities, timings=timings)

    def logits(self, memory: Memory, tokens: Sequence[int]) -> np.ndarray:
        """float32 [len(tokens), n_vocab]: what follows each token, with no rule applied."""
        stages.check_memory(memory, self.dims, self._identity)
        script = stages.score(self.checkpoint.vocabulary, memory.saved, stages.checked_tokens(tokens, self.dims))
        return _wait(self.engine.submit(script))

    def _plan(self, options: dict[str, Any]) -> Plan:
        return Plan(self.checkpoint, Options.of(options))


def _wait(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # does nothing unless the wait was interrupted


def _results(transcriptions: Any, keep_errors: bool) -> Iterator[Result | WhisperjetError]:
    with closing(transcriptions):
        for transcription in transcriptions:
            try:
                yield transcription.result()
            except WhisperjetError as error:
                if not keep_errors:
                    raise
                yield error
