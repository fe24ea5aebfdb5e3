"""Decoding a live stream's windows: finals, which depend on the audio alone, and partials, when there is time."""

from concurrent.futures import CancelledError, Future
from copy import copy
from dataclasses import dataclass, replace
from functools import cache

from whisperjet.audio.turns import TurnCutter
from whisperjet.audio.windows import Window
from whisperjet.dims import SAMPLE_RATE
from whisperjet.engine.engine import Engine
from whisperjet.engine.jobs import Script
from whisperjet.errors import OptionError
from whisperjet.options import Options
from whisperjet.results import Segment, Timings
from whisperjet.transcribe import segments
from whisperjet.transcribe.fallback import Decoder
from whisperjet.transcribe.language import is_sure
from whisperjet.transcribe.live_context import Context, not_before
from whisperjet.transcribe.phantoms import is_phantom
from whisperjet.transcribe.plan import Plan
from whisperjet.transcribe.speech import Speech
from whisperjet.transcribe.transcription import PROMPT_RESET_TEMPERATURE
from whisperjet.transcribe.window import Outcome, WindowTask

RECORDINGS_ONLY = ("ranges", "track", "long_form")
PARTIAL_INTERVAL = SAMPLE_RATE // 2
SPARSE = 0.75


@dataclass(frozen=True)
class Update:
    text: str
    """With its leading space. It takes the place of any partial text before it, even when it is empty."""
    final: bool
    """Final text never changes. Partial text is a guess at what has been said since the last final text."""
    segments: tuple[Segment, ...] = ()
    """The final text, timed on the stream's clock."""


class Lane:
    """One engine's live windows. Partials get only the room that the others leave, so they are the first to go."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        capacity = engine.scheduler.capacity
        self._room = max(capacity.windows // 4, 1) if capacity.concurrent else 1
        self._in_flight: set[Future[Outcome]] = set()

    @property
    def has_room(self) -> bool:
        return len(self._in_flight) < self._room

    def submit(self, task: WindowTask, window: Window, urgent: bool) -> Future[Outcome]:
        self._in_flight.add(future := self.engine.submit(task.script(window), task.timings, urgent=urgent))
        future.add_done_callback(self._in_flight.discard)
        return future


class Listener:
    """Carries one stream's language and latest turns from window to window. Only `cancel` is for other threads."""

    def __init__(self, lane: Lane, plan: Plan) -> None:
        for name in RECORDINGS_ONLY:
            if getattr(plan.options, name) != getattr(Options, name):
                raise OptionError(f"{name} is for recordings, not for live audio")
        self.plan, self.language, self.timings = plan, plan.language, Timings()
        self._lane, self._hasty = lane, _hasty(plan)
        self._context = Context()
        self._final: Future[Outcome] | None = None
        self._partial: Future[Outcome] | None = None
        self._partial_text, self._partial_due = "", 0
        self._cancelled = False

    def final(self, window: Window | None) -> Update:
        """Waits for the text, which is the back-pressure on audio that comes faster than it can be transcribed."""
        self.drop_partial()
        if window is None:
            return Update("", True)
        outcome = self._decode(window)
        self._remember(outcome, window)
        return Update("".join(segment.text for segment in outcome.segments), True, tuple(outcome.segments))

    def partial(self, cutter: TurnCutter) -> Update | None:
        """Never waits. Gives the last guess if it is ready and new, and starts the next one if it is due."""
        update = None
        if self._partial and self._partial.done():
            future, self._partial = self._partial, None
            failed = future.cancelled() or future.exception()  # If it matters, the final fails too.
            text = "" if failed else "".join(segment.text for segment in future.result().segments)
            if text and text != self._partial_text:
                self._partial_text, update = text, Update(text, False)
        due = cutter.speaking and cutter.end >= self._partial_due and not self._partial and self._lane.has_room
        if due and (window := cutter.so_far()) and len(window.samples) >= 2 * PARTIAL_INTERVAL:
            self._partial = self._lane.submit(self._task(_OneAttempt, self._hasty), window, urgent=False)
            self._partial_due = cutter.end + PARTIAL_INTERVAL
        return update

    def drop_partial(self) -> None:
        future, self._partial, self._partial_text = self._partial, None, ""
        if future:
            future.cancel()

    def cancel(self) -> None:
        """Frees the engine. A wait for final text ends in `CancelledError`."""
        self._cancelled = True
        for future in filter(None, (self._final, self._partial)):
            future.cancel()

    def _decode(self, window: Window) -> Outcome:
        """After earlier turns, the model makes words of any sound, and may skip a sentence that it has just written.

        So a scrap, and a turn that gave too little text, are checked against the window alone.
        """
        alone = cache(lambda: self._wait(self._task(WindowTask, self.plan), window))
        scrap = not Speech(window.speech, len(window.samples)).sustained
        if scrap and all(_is_noise(segment, self.plan.options) for segment in alone().segments):
            return Outcome()
        if not (joined := self._context.continuation(self.plan, window)):
            return alone()
        outcome = self._wait(self._task(_OneAttempt, joined.plan), joined.window)
        count = len(self._text(outcome))
        if not count or (count < SPARSE * joined.expected and count < SPARSE * len(self._text(alone()))):
            return alone()
        return Outcome([not_before(round(window.start / SAMPLE_RATE, 3), segment) for segment in outcome.segments])

    def _text(self, outcome: Outcome) -> list[int]:
        return [token for segment in outcome.segments for token in segment.tokens if token not in self.plan.times]

    def _task(self, kind: type[WindowTask], plan: Plan) -> WindowTask:
        return kind(plan, self._lane.engine.runner, self.timings, self.language)

    def _wait(self, task: WindowTask, window: Window) -> Outcome:
        self._final = self._lane.submit(task, window, urgent=True)
        try:
            if self._cancelled:
                raise CancelledError
            return self._final.result()
        finally:
            self._final.cancel()

    def _remember(self, outcome: Outcome, window: Window) -> None:
        speech, detection = Speech(window.speech, len(window.samples)), outcome.detection
        if detection and outcome.segments and not self.plan.options.multilingual and is_sure(detection, speech):
            self.language = detection.language
        # Text in a language that is still open would pull the next window towards it.
        if self.language is None or any(each.temperature > PROMPT_RESET_TEMPERATURE for each in outcome.segments):
            self._context = Context()
        else:
            self._context.add(window, self._text(outcome))


def _is_noise(segment: Segment, options: Options) -> bool:
    """A cry that would pass unwritten beside a file's speech is a turn of its own, so it gets half the doubt."""
    least, most = options.logprob_threshold, options.no_speech_threshold
    return least is not None and most is not None and segment.avg_logprob < least and segment.no_speech_prob > most / 2


def _hasty(plan: Plan) -> Plan:
    """For partials: one hypothesis, and no times."""
    hasty = copy(plan)
    hasty.options = replace(
        plan.options, word_timestamps=False, beam_size=1, patience=1, best_of=1, length_penalty=None
    )
    hasty.timestamps, hasty.sequences = False, 1
    return hasty


class _OneAttempt(WindowTask):
    """No fallback: it gives nothing unless its first attempt passes every check."""

    def _pass(self, window: Window, language: str, done: list[Segment], seamless: bool) -> Script[int | None]:
        plan, speech = self.plan, Speech(window.speech, len(window.samples))
        attempt = yield from Decoder(plan, language, 0).first()
        drafts = segments.read_drafts(plan, attempt) if attempt.passed and attempt.ended and not attempt.silent else []
        if drafts and not (yield from is_phantom(plan, language, drafts, attempt, speech)):
            done += yield from self._finish(drafts, attempt, language, speech, window.start / SAMPLE_RATE)
        return None
