"""What one server will take on. The CLI takes its flags and their help from here."""

from dataclasses import dataclass, field, fields
from typing import Any

from whisperjet.errors import OptionError

FIELD_BYTES = 16 * 1024
"""The longest text in a form or a session's settings."""


def _limit(default: float, metavar: str, help: str) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar})


@dataclass(frozen=True)
class Limits:
    max_upload: float = _limit(10_000, "MB", "The largest request.")
    max_duration: float = _limit(12 * 3600, "SECONDS", "The longest recording, once decoded.")
    max_requests: int = _limit(256, "COUNT", "Recordings being uploaded, waiting or running.")
    max_streams: int = _limit(32, "COUNT", "Live streams open at once.")
    client_timeout: float = _limit(60, "SECONDS", "How long a client may stall, while sending or receiving.")
    shutdown_timeout: float = _limit(600, "SECONDS", "How long a shutdown waits for accepted work.")

    def __post_init__(self) -> None:
        for limit in fields(self):
            if not 0 < (value := getattr(self, limit.name)) < float("inf"):
                raise OptionError(f"{limit.name} must be a number above 0, not {value}")

    @property
    def upload_bytes(self) -> int:
        return round(self.max_upload * 10**6)
