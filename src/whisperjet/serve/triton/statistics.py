"""The totals that Triton's `ModelStatistics` reports, for each of the model's names."""

import time
from collections.abc import Mapping

from tritonclient.grpc import service_pb2

from whisperjet.serve.triton.mapping import MODELS, VERSION

_BATCH_STAGES = ("compute_input", "compute_infer", "compute_output")


class Statistics:
    def __init__(self) -> None:
        self._models = {name: service_pb2.ModelStatistics(name=name, version=VERSION) for name in MODELS}

    def succeeded(self, name: str, batch_size: int, seconds: Mapping[str, float]) -> None:
        """`seconds` has the three compute stages and "queue"."""
        model = self._models[name]
        model.last_inference = time.time_ns() // 10**6
        model.inference_count += batch_size
        model.execution_count += 1
        for stage, duration in {**seconds, "success": sum(seconds.values())}.items():
            _add(getattr(model.inference_stats, stage), duration)
        batch = next((batch for batch in model.batch_stats if batch.batch_size == batch_size), None)
        batch = batch or model.batch_stats.add(batch_size=batch_size)
        for stage in _BATCH_STAGES:
            _add(getattr(batch, stage), seconds[stage])

    def failed(self, name: str, seconds: float) -> None:
        """Leaves `last_inference`: clients that find it expect the stages of a success."""
        _add(self._models[name].inference_stats.fail, seconds)

    def report(self, name: str) -> service_pb2.ModelStatisticsResponse:
        """An empty name asks for all."""
        return service_pb2.ModelStatisticsResponse(model_stats=[self._models[name]] if name else self._models.values())


def _add(total: service_pb2.StatisticDuration, seconds: float) -> None:
    total.count += 1
    total.ns += max(round(seconds * 1e9), 1)  # A zero vanishes from the JSON that clients index.
