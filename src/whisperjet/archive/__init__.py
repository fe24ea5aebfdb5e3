"""Whole archives: resumable jobs, in one process or on Ray Data."""

from whisperjet.archive.run import transcribe_archive
from whisperjet.archive.tally import Failure, Tally
from whisperjet.archive.transcriber import Transcriber

__all__ = ["Failure", "Tally", "Transcriber", "transcribe_archive"]
