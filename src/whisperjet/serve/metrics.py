"""The server's figures, for Prometheus. No label ever holds anything that a client wrote."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from whisperjet.engine.scheduler import Scheduler

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "whisperjet_requests", "Requests that have ended.", ["protocol", "outcome"], registry=registry
        )
        self.active = Gauge(
            "whisperjet_requests_active", "Accepted and not yet ended.", ["protocol"], registry=registry
        )
        self.latency = Histogram(
            "whisperjet_request_seconds",
            "From admission to the end of a successful reply. Live streams are left out.",
            ["protocol"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.audio_seconds = Counter("whisperjet_audio_seconds", "Audio transcribed.", registry=registry)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "queue_windows": ("Windows waiting to join the batch.", lambda: scheduler.waiting),
            "batch_windows": ("Windows in the batch.", lambda: scheduler.in_flight),
            "batch_windows_limit": ("The most windows in the batch.", lambda: scheduler.capacity.windows),
            "cache_pages": ("Self-attention pages in use.", lambda: scheduler.pages.used),
            "cache_pages_limit": ("Self-attention pages in all.", lambda: scheduler.capacity.pages),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"whisperjet_{name}", meaning, registry=registry).set_function(read)
