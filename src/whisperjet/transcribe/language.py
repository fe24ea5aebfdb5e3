"""When a window's language holds for the rest of its recording or stream."""

from whisperjet.transcribe.fallback import Detection
from whisperjet.transcribe.speech import Speech

CONFIDENT, CERTAIN = 0.5, 0.9
"""The probability that it takes: with sustained speech, and with only scraps."""


def is_sure(detection: Detection, speech: Speech) -> bool:
    """Music or a cough at the start must not decide the language of an hour of speech."""
    likely = detection.probabilities[detection.language] >= (CONFIDENT if speech.sustained else CERTAIN)
    return likely and detection.no_speech_prob < CONFIDENT
