"""How far a job has got, and what went wrong."""

import csv
import io
import time
from dataclasses import dataclass, field

from whisperjet.archive.locations import STDIN, Local, Location
from whisperjet.transcribe.subtitles import one_line


@dataclass(frozen=True, slots=True)
class Failure:
    file: str
    problem: str

    @classmethod
    def of(cls, location: Location, error: BaseException | str) -> "Failure":
        problem = getattr(error, "strerror", None) or str(error)
        for name in (str(location), *([location.path] if isinstance(location, Local) else [])):
            problem = problem.removeprefix(f"{name}: ").removeprefix(f"{name!r}: ")
        return cls("<stdin>" if location == STDIN else str(location), problem)

    def __str__(self) -> str:
        return self.problem if self.problem.startswith(self.file) else f"{self.file}: {self.problem}"


@dataclass
class Tally:
    files: int = 0
    """The recordings that were found."""
    transcribed: int = 0
    skipped: int = 0
    """Already done."""
    edited: int = 0
    """Of the skipped, those with a transcript that someone has changed since."""
    failed: int = 0
    """Of the recordings, those left without a transcript."""
    seconds: float = 0.0
    """Of audio transcribed in this run."""
    share: float = 0.0
    """Of this run's work, by the size of the files."""
    failures: list[Failure] = field(default_factory=list)
    """Also holds damaged recordings, and names that led to none."""
    started: float = field(default_factory=time.monotonic, repr=False, compare=False)

    @property
    def seconds_left(self) -> float | None:
        return (time.monotonic() - self.started) * (1 - self.share) / self.share if self.share else None

    def __str__(self) -> str:
        settled = self.transcribed + self.skipped + self.failed
        counts = {"already done": self.skipped, "of them edited and kept": self.edited, "failed": self.failed}
        detail = ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
        parts = [f"{settled:,} of {self.files:,} files" + (f" ({detail})" if detail else "")]
        parts.append(f"{self.seconds / 3600:,.2f} h of audio")
        if settled < self.files and (left := self.seconds_left) is not None:
            parts.append(f"{left // 3600:.0f}:{left // 60 % 60:02.0f}:{int(left % 60):02} left")
        return ", ".join(parts)


def failure_report(failures: list[Failure]) -> bytes:
    """CSV whose cells a spreadsheet shows as text."""
    rows = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL)
    rows.writerow(["file", "problem"])
    for failure in failures:
        cells = map(one_line, (failure.file, failure.problem))
        rows.writerow(f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell for cell in cells)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")
