"""The models and tensors that Triton's Whisper clients use, and the transcriptions that they ask for."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from whisperjet.audio.pcm import check_samples
from whisperjet.errors import OptionError

MODELS = ("whisper", "infer_bls", "whisper_bls")
"""Names for the one model."""
VERSION = "1"
WEIGHTS = "converted"
"""In a model repository, the converted folder, beside model.py."""
MAX_BATCH = 64
MAX_PREFIX_BYTES = 8192
"""Far more than the tokens that a prefix may hold. It spares the tokenizer."""


@dataclass(frozen=True)
class Tensor:
    """Every tensor is [batch, width], and a width of -1 is any."""

    name: str
    datatype: str
    width: int
    optional: bool = False

    @property
    def config_type(self) -> str:
        return "TYPE_STRING" if self.datatype == "BYTES" else f"TYPE_{self.datatype}"


WAV = Tensor("WAV", "FP32", -1)
WAV_LENS = Tensor("WAV_LENS", "INT32", 1, optional=True)
TEXT_PREFIX = Tensor("TEXT_PREFIX", "BYTES", 1, optional=True)
TRANSCRIPTS = Tensor("TRANSCRIPTS", "BYTES", 1)
INPUTS = {tensor.name: tensor for tensor in (WAV, WAV_LENS, TEXT_PREFIX)}


@dataclass(frozen=True, eq=False)
class Row:
    """One recording of a batch."""

    samples: np.ndarray
    prefix: str | None


def check_shapes(shapes: Mapping[str, tuple[int, ...]]) -> None:
    """`shapes` has some of the names in `INPUTS`."""
    if WAV.name not in shapes:
        raise OptionError("the input WAV is missing")
    wav = shapes[WAV.name]
    if len(wav) != 2 or not 1 <= wav[0] <= MAX_BATCH or wav[1] < 1:
        raise OptionError(f"WAV must be [batch, samples], with a batch of 1 to {MAX_BATCH}, not {list(wav[:8])}")
    for name, shape in shapes.items():
        if name != WAV.name and shape != (wav[0], 1):
            raise OptionError(f"{name} must be [{wav[0]}, 1], to match WAV, not {list(shape[:8])}")


def read_rows(tensors: Mapping[str, np.ndarray]) -> list[Row]:
    check_shapes({name: array.shape for name, array in tensors.items()})
    wav = tensors[WAV.name]
    lengths = tensors[WAV_LENS.name][:, 0] if WAV_LENS.name in tensors else [wav.shape[1]] * len(wav)
    prefixes = tensors[TEXT_PREFIX.name][:, 0] if TEXT_PREFIX.name in tensors else [b""] * len(wav)
    return [
        Row(_unpadded(padded, int(length)), _prefix(prefix))
        for padded, length, prefix in zip(wav, lengths, prefixes, strict=True)
    ]


def transcripts(texts: list[str]) -> np.ndarray:
    return np.array([[text.strip().encode()] for text in texts], object)


def _unpadded(padded: np.ndarray, length: int) -> np.ndarray:
    """Final zeros go even when there is a length, so that clients with and without one get the same text."""
    if not 1 <= length <= len(padded):
        raise OptionError(f"WAV_LENS must be from 1 to the {len(padded)} samples of WAV, not {length}")
    samples = padded[:length]
    check_samples(samples)
    zeros = int(np.argmax(samples[::-1] != 0))  # 0 for pure silence, which stays whole
    return samples[: length - zeros]


def _prefix(encoded: bytes) -> str | None:
    if len(encoded) > MAX_PREFIX_BYTES:
        raise OptionError(f"TEXT_PREFIX has {len(encoded)} bytes; the limit is {MAX_PREFIX_BYTES}")
    try:
        return encoded.decode() or None
    except UnicodeDecodeError:
        raise OptionError("TEXT_PREFIX is not UTF-8") from None
