"""A fast engine and toolkit for Whisper speech recognition.

Names are imported when first used, so that the command line starts quickly.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from whisperjet.errors import AudioError, DeviceError, MissingExtraError, ModelError, OptionError, WhisperjetError
from whisperjet.options import Options
from whisperjet.results import Result, Segment, Timings, Word

if TYPE_CHECKING:
    from whisperjet.api import load
    from whisperjet.arrays import load_array, save_array
    from whisperjet.conversion import convert
    from whisperjet.export.targets import export_model
    from whisperjet.model import Model
    from whisperjet.stages import Memory
    from whisperjet.transcribe.listener import Update
    from whisperjet.transcribe.live import Live
    from whisperjet.transcribe.transcription import Transcription

__all__ = [
    "AudioError",
    "DeviceError",
    "Live",
    "Memory",
    "MissingExtraError",
    "Model",
    "ModelError",
    "OptionError",
    "Options",
    "Result",
    "Segment",
    "Timings",
    "Transcription",
    "Update",
    "WhisperjetError",
    "Word",
    "convert",
    "export_model",
    "load",
    "load_array",
    "save_array",
]

# ONNX Runtime, which detects voice, reports to its maker unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "Live": "transcribe.live",
    "Memory": "stages",
    "Model": "model",
    "Transcription": "transcribe.transcription",
    "Update": "transcribe.listener",
    "convert": "conversion",
    "export_model": "export.targets",
    "load": "api",
    "load_array": "arrays",
    "save_array": "arrays",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'whisperjet' has no attribute {name!r}")
    return getattr(import_module(f"whisperjet.{_HOMES[name]}"), name)
