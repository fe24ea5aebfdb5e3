"""A model repository for Triton Inference Server. One name holds the weights, and the others are ensembles of it."""

from pathlib import Path

from whisperjet.checkpoint import Checkpoint, write_folder
from whisperjet.checkpoint.directories import entries
from whisperjet.checkpoint.folder import FOLDER_FILES
from whisperjet.progress import Progress
from whisperjet.serve.triton.mapping import INPUTS, MAX_BATCH, MODELS, TRANSCRIPTS, VERSION, WEIGHTS, Tensor

MAIN, *ALIASES = MODELS
CONVERTED = Path(MAIN, VERSION, WEIGHTS)


def write_repository(checkpoint: Checkpoint, folder: Path, precision: str, progress: Progress) -> None:
    write_folder(checkpoint, folder / CONVERTED, precision, progress)
    for path, text in _texts().items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, "utf-8")


def has_additions(folder: Path) -> bool:
    """Whether a repository's models hold a file that an export didn't put there, such as another version."""
    own = {*_texts(), *(CONVERTED / name for name in FOLDER_FILES)}
    folders = [path for name in MODELS for path in (folder / name).glob("**/") if path.name != "__pycache__"]
    found = (inner / name for inner in folders for name in entries(inner))
    return any(not path.is_dir() and path.relative_to(folder) not in own for path in found)


def _texts() -> dict[Path, str]:
    texts = {
        Path(MAIN, "config.pbtxt"): _config(MAIN, 'backend: "python"', "instance_group { count: 1 kind: KIND_MODEL }"),
        Path(
            MAIN, VERSION, "model.py"
        ): "from whisperjet.serve.triton.backend import TritonPythonModel  # noqa: F401\n",
    }
    for name in ALIASES:
        texts[Path(name, "config.pbtxt")] = _config(name, 'platform: "ensemble"', _ensemble())
        # Triton needs the version's folder, and git and object stores drop empty ones.
        texts[Path(name, VERSION, ".keep")] = ""
    return texts


def _config(name: str, kind: str, scheduling: str) -> str:
    tensors = [*(_tensor("input", tensor) for tensor in INPUTS.values()), _tensor("output", TRANSCRIPTS)]
    return "\n".join([f'name: "{name}"', kind, f"max_batch_size: {MAX_BATCH}", *tensors, scheduling, ""])


def _tensor(role: str, tensor: Tensor) -> str:
    optional = " optional: true" if tensor.optional else ""
    return f'{role} {{ name: "{tensor.name}" data_type: {tensor.config_type} dims: [{tensor.width}]{optional} }}'


def _ensemble() -> str:
    roles = [*(("input", name) for name in INPUTS), ("output", TRANSCRIPTS.name)]
    maps = "".join(f'    {role}_map {{ key: "{name}" value: "{name}" }}\n' for role, name in roles)
    return f'ensemble_scheduling {{\n  step {{\n    model_name: "{MAIN}"\n    model_version: -1\n{maps}  }}\n}}'
