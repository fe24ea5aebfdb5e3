"""The model that Triton Inference Server's Python backend runs. Only that server can import this."""

import json
import threading
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from whisperjet.api import load
from whisperjet.errors import AudioError, DeviceError, OptionError
from whisperjet.serve.triton.mapping import MAX_BATCH, TRANSCRIPTS, WEIGHTS, Row, read_rows, transcripts

POLL_SECONDS = 0.1
"""Triton doesn't announce a cancellation: it has to be asked."""


class TritonPythonModel:
    """`execute` returns before its requests are answered, so that later ones join the same in-flight batch."""

    def initialize(self, args: dict[str, str]) -> None:
        _check_numpy()
        self._model = load(Path(args["model_repository"], args["model_version"], WEIGHTS), **_keywords(args))
        self._room = threading.Semaphore(MAX_BATCH)
        self._requests, self._rows = ThreadPoolExecutor(MAX_BATCH), ThreadPoolExecutor(MAX_BATCH)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._room.acquire()  # The rest wait in Triton's own queue.
            # Copied, because Triton takes its buffers back when this returns.
            tensors = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            answer = self._requests.submit(self._answer, tensors, request.get_response_sender())
            answer.add_done_callback(lambda _: self._room.release())

    def finalize(self) -> None:
        self._requests.shutdown()
        self._rows.shutdown()
        self._model.close()

    def _answer(self, tensors: dict[str, Any], sender: Any) -> None:
        try:
            texts = self._transcribe_all(read_rows(tensors), sender)
            response = triton.InferenceResponse([triton.Tensor(TRANSCRIPTS.name, transcripts(texts))])
        except Exception as error:
            response = triton.InferenceResponse(error=triton.TritonError(str(error), _code(error)))
        sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _transcribe_all(self, rows: list[Row], sender: Any) -> list[str]:
        over = threading.Event()
        futures = [self._rows.submit(self._transcribe, row, over) for row in rows]
        try:
            while not sender.is_cancelled():
                done, running = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
                texts = {future: future.result() for future in done}
                if not running:
                    return [texts[future] for future in futures]
            raise CancelledError("the request was cancelled")
        finally:
            over.set()
            for future in futures:
                future.cancel()

    def _transcribe(self, row: Row, over: threading.Event) -> str:
        transcription = self._model.stream(row.samples, prefix=row.prefix)
        for _ in transcription:
            if over.is_set():
                transcription.cancel()
        return transcription.result().text


def _check_numpy() -> None:
    """Under NumPy 2, a back end built for NumPy 1 repeats each tensor's first value, and speech becomes silence."""
    probe = np.arange(2, dtype=np.int32)
    sent = triton.Tensor("probe", probe)
    if not np.array_equal(triton.Tensor.from_dlpack("probe", sent.to_dlpack()).as_numpy(), probe):
        raise DeviceError(f"this Triton garbles tensors under NumPy {np.__version__}: run pip install 'numpy<2'")


def _keywords(args: dict[str, str]) -> dict[str, Any]:
    """The parameters of config.pbtxt that are for `load`. Triton's own are in capitals."""
    parameters = json.loads(args["model_config"]).get("parameters", {})
    values = {name: value["string_value"] for name, value in parameters.items() if name.islower()}
    return {name: int(value) if value.isdecimal() else value for name, value in values.items()}


def _code(error: Exception) -> Any:
    if isinstance(error, AudioError | OptionError):
        return triton.TritonError.INVALID_ARG
    return triton.TritonError.CANCELLED if isinstance(error, CancelledError) else triton.TritonError.INTERNAL
