"""Who can enter a race."""

from collections.abc import Callable
from dataclasses import dataclass

OURS = "whisperjet"
SETTINGS = {
    OURS: ("default", "full-padding"),
    "faster-whisper": ("plain", "workers", "batched", "batched-workers"),
    "openvino": ("plain", "workers", "float-activations", "float-activations-workers"),
}
"""`workers` is one single-threaded worker per core, each on its own file."""
BY_NAME = {
    OURS: ("sequential", "int4", "float32", "stages", "onnx", "cli", "http", "grpc"),
    "faster-whisper": ("batched-untimed", "float32"),
}
"""Other features and ways in, which run only when they are named."""

Transcriber = Callable[[list[str]], list[str]]


@dataclass(frozen=True)
class Entry:
    engine: str
    setting: str
    model: str
    threads: int
    language: str | None = "en"
    beam_size: int = 1
    word_timestamps: bool = False
    singly: bool = False
    """Whether each file waits for the one before."""

    @property
    def workers(self) -> int:
        return self.threads if self.setting.endswith("workers") else 1
