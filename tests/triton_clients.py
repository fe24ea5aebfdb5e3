"""What sherpa's and NVIDIA's Whisper clients send and read, with the real tritonclient."""

import numpy as np
from tritonclient.grpc import InferInput, InferRequestedOutput
from tritonclient.utils import np_to_triton_dtype

ENGLISH = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
OUTPUTS = [InferRequestedOutput("TRANSCRIPTS")]


def tensors(*clips, prefix=ENGLISH, lengths=True, pad_to=10):
    """Padded with zeros to the next multiple of `pad_to` seconds."""
    step = pad_to * 16000
    wav = np.zeros((len(clips), (max(map(len, clips)) // step + 1) * step), np.float32)
    for row, clip in zip(wav, clips, strict=True):
        row[: len(clip)] = clip
    arrays = {"WAV": wav}
    if lengths:
        arrays["WAV_LENS"] = np.array([[len(clip)] for clip in clips], np.int32)
    if prefix is not None:
        arrays["TEXT_PREFIX"] = np.array([[prefix]] * len(clips), object)
    return arrays


def inputs(arrays):
    return [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def texts(result):
    return [b" ".join(row).decode() for row in result.as_numpy("TRANSCRIPTS")]


def ask(client, arrays, model="infer_bls", **keywords):
    return texts(client.infer(model, inputs(arrays), outputs=OUTPUTS, **keywords))


def alone(model, clip, prefix=ENGLISH):
    return model.transcribe(np.trim_zeros(clip, "b"), prefix=prefix).text


async def stream(client, *requests, model="whisper_bls", **keywords):
    """Each reply, as a (result, error) pair. A request's id is its index."""

    async def send():
        for index, arrays in enumerate(requests):
            yield {"model_name": model, "inputs": inputs(arrays), "outputs": OUTPUTS, "request_id": str(index)}

    return [reply async for reply in client.stream_infer(send(), **keywords)]
