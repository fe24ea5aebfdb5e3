"""Decoding a live stream's windows: finals, which depend on the audio alone, and partials, when there is time."""

from concurrent.futures import CancelledError, Future
from dataclasses import dataclass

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
from whisperjet.transcribe.phantoms import is_phantom
from whisperjet.transcribe.plan import Plan
from whisperjet.transcribe.speech import Speech
from whisperjet.transcribe.transcription import PROMPT_RESET_TEMPERATURE
from whisperjet.transcribe.window import Outcome, WindowTask

RECORDINGS_ONLY = ("ranges", "track", "long_form")
PARTIAL_INTERVAL = SAMPLE_RATE // 2
CONTEXT_TOKENS = 32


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
    """Carries one stream's language and latest words from window to window. Only `cancel` is for other threads."""

    def __init__(self, lane: Lane, plan: Plan) -> None:
        for name in RECORDINGS_ONLY:
            if getattr(plan.options, name) != getattr(Options, name):
                raise OptionError(f"{name} is for recordings, not for live audio")
        self.plan, self.language, self.timings = plan, plan.language, Timings()
        self._lane = lane
        self._previous: list[int] = []
        self._final: Future[Outcome] | None = None
        self._partial: Future[Outcome] | None = None
        self._partial_text, self._partial_due = "", 0
        self._cancelled = False

    def final(self, window: Window | None) -> Update:
        """Waits for the text, which is the back-pressure on audio that comes faster than it can be transcribed."""
        self.drop_partial()
        if window is None:
            return Update("", True)
        self._final = self._lane.submit(self._task(WindowTask), window, urgent=True)
        try:
            if self._cancelled:
                raise CancelledError
            outcome = self._final.result()
        finally:
            self._final.cancel()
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
            self._partial = self._lane.submit(self._task(_Guess), window, urgent=False)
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

    def _task(self, kind: type[WindowTask]) -> WindowTask:
        return kind(self.plan, self._lane.engine.runner, self.timings, self.language, tuple(self._previous))

    def _remember(self, outcome: Outcome, window: Window) -> None:
        speech, detection = Speech(window.speech, len(window.samples)), outcome.detection
        if detection and not self.plan.options.multilingual and is_sure(detection, speech):
            self.language = detection.language
        # Text in a language that is still open would pull the next window towards it.
        if self.language is None or any(each.temperature > PROMPT_RESET_TEMPERATURE for each in outcome.segments):
            self._previous = []
        else:
            tokens = [token for each in outcome.segments for token in each.tokens if token not in self.plan.times]
            self._previous = (self._previous + tokens)[-CONTEXT_TOKENS:]


class _Guess(WindowTask):
    """One attempt, with no fallback and no word times."""

    def _pass(self, window: Window, language: str, done: list[Segment], seamless: bool) -> Script[int | None]:
        plan, speech = self.plan, Speech(window.speech, len(window.samples))
        attempt = yield from Decoder(plan, language, 0, self.previous).first()
        drafts = segments.read_drafts(plan, attempt) if attempt.passed and not attempt.silent else []
        if drafts and not (yield from is_phantom(plan, language, drafts, attempt, speech)):
            done += segments.finish(plan, drafts, attempt, language, speech, window.start / SAMPLE_RATE)
        return None
