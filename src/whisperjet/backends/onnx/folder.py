"""An export's manifest, and the side files that its graphs need."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from whisperjet.audio.mel import mel_filters
from whisperjet.checkpoint import Checkpoint, Vocabulary, settings_from_json
from whisperjet.checkpoint.directories import entries
from whisperjet.checkpoint.files import read_json
from whisperjet.checkpoint.validity import check_contents, check_dims
from whisperjet.dims import Dims
from whisperjet.errors import ModelError

FORMAT_VERSION = 1
MANIFEST = "export.json"
LOADABLE = ("onnx", "tensorrt")


@dataclass(frozen=True)
class Export:
    folder: Path
    target: str
    checkpoint: Checkpoint
    """Without weights."""
    activations: str
    builder: str | None
    """The TensorRT module and version that made the engines."""


def is_export(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST))


def is_only_an_export(folder: Path) -> bool:
    """Whether replacing the folder would lose nothing but an earlier export."""
    try:
        return is_export(folder) and entries(folder) <= {MANIFEST, *read_json(folder / MANIFEST)["files"]}
    except (ModelError, KeyError, TypeError):
        return False


def write_side_files(checkpoint: Checkpoint, folder: Path) -> None:
    checkpoint.vocabulary.save(folder)
    np.save(folder / "mel_filters.npy", mel_filters(checkpoint.dims.n_mels))


def write_manifest(checkpoint: Checkpoint, folder: Path, target: str, precision: str, **details: Any) -> None:
    """Comes last, since it lists the other files."""
    manifest = {
        "format_version": FORMAT_VERSION,
        "target": target,
        "name": checkpoint.name,
        "precision": precision,
        **details,
        "dims": asdict(checkpoint.dims),
        "settings": asdict(checkpoint.settings),
        "files": sorted(entries(folder) - {MANIFEST}),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1, default=int) + "\n", "utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise ModelError(
            f"{folder} has export format {version!r}, and this whisperjet reads format {FORMAT_VERSION}: "
            "upgrade whisperjet, or export the model again"
        )
    return manifest


def runs_elsewhere(path: str | os.PathLike[str]) -> bool:
    """Whether this is an export that `load` can't run."""
    return is_export(path) and read_manifest(Path(path)).get("target") in ("sherpa", "torchscript")


def unwrapped(model: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The converted folder inside a Triton repository. Any other model is itself."""
    folder = Path(os.path.expanduser(model))
    inner = read_manifest(folder).get("converted") if is_export(folder) else None
    return folder / str(inner) if inner else model


def open_export(folder: Path) -> Export:
    manifest = read_manifest(folder)

    def no_weights(name: str) -> NoReturn:
        raise ModelError(f"{folder} is an export, whose weights are inside its graphs: use its source")

    try:
        if (target := manifest["target"]) not in LOADABLE:
            raise ModelError(f"{folder} is a {target} export, which runs in its own runtime: export to onnx instead")
        for name in manifest["files"]:
            if not (folder / name).is_file():
                raise KeyError(name)
        model = manifest["name"], Dims(**manifest["dims"]), manifest["precision"], Vocabulary.load(folder)
        checkpoint = Checkpoint(*model, settings_from_json(manifest["settings"]), no_weights, no_weights)
        check_dims(checkpoint.dims)
        check_contents(checkpoint)
        return Export(folder, target, checkpoint, manifest["activations"], manifest.get("builder"))
    except (OSError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"{folder} is damaged ({cause}): export the model again") from None
