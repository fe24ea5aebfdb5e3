"""One inference request, from its message to its replies."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import astuple
from time import perf_counter

from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from whisperjet.dims import WINDOW_SAMPLES
from whisperjet.options import Options
from whisperjet.results import Result
from whisperjet.serve.service import Service
from whisperjet.serve.triton.mapping import Row, read_rows, transcripts
from whisperjet.serve.triton.messages import check_model, read_tensors, response
from whisperjet.serve.triton.statistics import Statistics

PROTOCOL = "grpc"
OnPartial = Callable[[ModelInferResponse], Awaitable[None]]


class Inference:
    def __init__(self, service: Service) -> None:
        self._service, self.statistics = service, Statistics()

    async def answer(self, request: ModelInferRequest, on_partial: OnPartial | None = None) -> ModelInferResponse:
        """The caller holds a place for the first row. `on_partial` gets the text so far of rows over 30 s."""
        check_model(request.model_name, request.model_version)
        started = perf_counter()
        try:
            rows = await asyncio.to_thread(lambda: read_rows(read_tensors(request)))
            read = perf_counter()
            results = await self._transcribe(request, rows, on_partial)
        except BaseException:
            self.statistics.failed(request.model_name, perf_counter() - started)
            raise
        heard = perf_counter()
        reply = response(request, transcripts([result.text for result in results]))
        work = min(sum(sum(astuple(result.timings)) for result in results), heard - read)
        seconds = {
            "compute_input": read - started,
            "queue": heard - read - work,
            "compute_infer": work,
            "compute_output": perf_counter() - heard,
        }
        self.statistics.succeeded(request.model_name, len(rows), seconds)
        return reply

    async def _transcribe(
        self, request: ModelInferRequest, rows: list[Row], on_partial: OnPartial | None
    ) -> list[Result]:
        service, texts = self._service, [""] * len(rows)
        async with AsyncExitStack() as stack:
            for _ in rows[1:]:
                stack.enter_context(service.admit(PROTOCOL))
            jobs = [await stack.enter_async_context(service.stream(row.samples, self._options(row))) for row in rows]
            for index, (row, job) in enumerate(zip(rows, jobs, strict=True)):
                async for segment in job:
                    texts[index] += segment.text
                    if on_partial and len(row.samples) > WINDOW_SAMPLES:
                        await on_partial(response(request, transcripts(texts)))
            return [await job.result() for job in jobs]

    def _options(self, row: Row) -> Options:
        """A prefix says what these options do, so it takes the place of the server's own."""
        if row.prefix is None:
            return self._service.defaults
        unset = {name: getattr(Options, name) for name in ("language", "multilingual", "task", "timestamps")}
        return self._service.options(prefix=row.prefix, **unset)
