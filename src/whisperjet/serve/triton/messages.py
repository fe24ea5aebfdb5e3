"""Triton's protobuf messages, to and from the mapping's arrays."""

import math
import struct

import numpy as np
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.utils import serialize_byte_tensor

from whisperjet.errors import ModelError, OptionError
from whisperjet.serve.triton.mapping import INPUTS, MAX_BATCH, MODELS, TRANSCRIPTS, VERSION, Tensor, check_shapes

PLATFORM = "whisperjet"
_NUMBERS = {"FP32": ("<f4", "fp32_contents"), "INT32": ("<i4", "int_contents")}


class UnknownModelError(ModelError):
    pass


def is_served(name: str, version: str) -> bool:
    return name in MODELS and version in ("", VERSION)


def check_model(name: str, version: str) -> None:
    if not is_served(name, version):
        asked = f"{name[:80]!r}" + (f" at version {version[:20]!r}" if version else "")
        raise UnknownModelError(f"there is no model {asked}: ask for {', '.join(MODELS)}, at version {VERSION}")


def read_tensors(request: ModelInferRequest) -> dict[str, np.ndarray]:
    _check_names(request)
    shapes = {sent.name: tuple(sent.shape) for sent in request.inputs}
    check_shapes(shapes)
    raw = request.raw_input_contents
    if raw and (len(raw) != len(request.inputs) or any(sent.contents.ListFields() for sent in request.inputs)):
        raise OptionError("raw_input_contents must have one entry for each input, and no input may have contents too")
    tensors = {}
    for index, sent in enumerate(request.inputs):
        tensor, count = INPUTS[sent.name], math.prod(shapes[sent.name])
        values = _from_raw(tensor, raw[index], count) if raw else _from_contents(tensor, sent.contents)
        if values is None or len(values) != count:
            raise OptionError(f"the data of {sent.name} is not the {count} values that its shape says")
        tensors[sent.name] = values.reshape(shapes[sent.name])
    return tensors


def response(request: ModelInferRequest, transcripts: np.ndarray) -> service_pb2.ModelInferResponse:
    reply = service_pb2.ModelInferResponse(model_name=request.model_name, model_version=VERSION, id=request.id)
    reply.outputs.add(name=TRANSCRIPTS.name, datatype=TRANSCRIPTS.datatype, shape=transcripts.shape)
    reply.raw_output_contents.append(serialize_byte_tensor(transcripts).item())
    return reply


def streamed(
    reply: service_pb2.ModelInferResponse, final: bool, error: str = ""
) -> service_pb2.ModelStreamInferResponse:
    reply.parameters["triton_final_response"].bool_param = final
    return service_pb2.ModelStreamInferResponse(infer_response=reply, error_message=error)


def model_metadata(name: str) -> service_pb2.ModelMetadataResponse:
    metadata = service_pb2.ModelMetadataResponse(name=name, versions=[VERSION], platform=PLATFORM)
    for listed, tensors in ((metadata.inputs, INPUTS.values()), (metadata.outputs, [TRANSCRIPTS])):
        for tensor in tensors:
            listed.add(name=tensor.name, datatype=tensor.datatype, shape=[-1, tensor.width])
    return metadata


def model_config(name: str) -> service_pb2.ModelConfigResponse:
    config = model_config_pb2.ModelConfig(name=name, platform=PLATFORM, max_batch_size=MAX_BATCH)
    for tensor in INPUTS.values():
        config.input.add(name=tensor.name, data_type=tensor.config_type, dims=[tensor.width], optional=tensor.optional)
    config.output.add(name=TRANSCRIPTS.name, data_type=TRANSCRIPTS.config_type, dims=[TRANSCRIPTS.width])
    return service_pb2.ModelConfigResponse(config=config)


def _check_names(request: ModelInferRequest) -> None:
    seen = set[str]()
    for sent in request.inputs:
        if sent.name not in INPUTS:
            raise OptionError(f"there is no input {sent.name[:80]!r}: the inputs are {', '.join(INPUTS)}")
        if sent.name in seen:
            raise OptionError(f"the input {sent.name} is given twice")
        if sent.datatype != (datatype := INPUTS[sent.name].datatype):
            raise OptionError(f"{sent.name} must be {datatype}, not {sent.datatype[:20]!r}")
        seen.add(sent.name)
    for wanted in request.outputs:
        if wanted.name != TRANSCRIPTS.name:
            raise OptionError(f"there is no output {wanted.name[:80]!r}: the output is {TRANSCRIPTS.name}")
    if any("shared_memory_region" in each.parameters for each in (*request.inputs, *request.outputs)):
        raise OptionError("shared memory is not supported: send the data in the request")


def _from_contents(tensor: Tensor, contents: service_pb2.InferTensorContents) -> np.ndarray:
    if tensor.datatype == "BYTES":
        return np.array(contents.bytes_contents[: MAX_BATCH + 1], object)
    dtype, field = _NUMBERS[tensor.datatype]
    return np.asarray(getattr(contents, field), dtype)


def _from_raw(tensor: Tensor, raw: bytes, count: int) -> np.ndarray | None:
    if tensor.datatype == "BYTES":
        return _strings(raw, count)
    return None if len(raw) % 4 else np.frombuffer(raw, _NUMBERS[tensor.datatype][0])


def _strings(raw: bytes, count: int) -> np.ndarray | None:
    """Each follows its length. tritonclient's reader would go on past `count`, for as long as a message lasts."""
    strings, end = list[bytes](), 0
    while len(strings) < count and end + 4 <= len(raw):
        start = end + 4
        end = start + struct.unpack_from("<I", raw, end)[0]
        strings.append(raw[start:end])
    return np.array(strings, object) if end == len(raw) else None
