"""Reading a model's files, with a message for each way in which they turn out to be something else."""

import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from whisperjet.errors import ModelError

ACCEPTED = "whisperjet reads Hugging Face checkpoints (safetensors or .bin), PEFT LoRA adapters and OpenAI .pt files"
_SIGNATURES = {b"lmgg": "a whisper.cpp (ggml) model", b"GGUF": "a GGUF model"}
_FOREIGN_FILES = {
    "whisperjet.json": "a converted folder, which is opened by its own path on this machine",
    "model.bin": "a CTranslate2 (faster-whisper) model",
    "ggml*.bin": "a whisper.cpp (ggml) model",
    "*.gguf": "a GGUF model",
    "*.onnx": "an ONNX model",
    "openvino*": "an OpenVINO model",
    "*.engine": "a TensorRT engine",
    "rank0.safetensors": "a TensorRT-LLM checkpoint",
    "weights.npz": "an MLX model",
    "flax_model.msgpack": "a Flax model",
    "tf_model.h5": "a TensorFlow model",
}


def foreign_error(label: object, kind: str) -> ModelError:
    return ModelError(f"{label} is {kind}; {ACCEPTED}")


def foreign_kind(names: Collection[str]) -> str | None:
    """What files with these names hold, if it is another runtime's model."""
    matches = (kind for glob, kind in _FOREIGN_FILES.items() if any(PurePosixPath(n).match(glob) for n in names))
    return next(matches, None)


def open_file(path: Path) -> BinaryIO:
    """Opens a file that should have content of its own."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
        if not head:
            raise ModelError(f"{path} is empty")
        if head.startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself: run git lfs pull in its repository")
        if head[:4] in _SIGNATURES:
            raise foreign_error(path, _SIGNATURES[head[:4]])
        return path.open("rb")
    except OSError as error:
        raise ModelError(f"can't read {path}: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    with open_file(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return content


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
