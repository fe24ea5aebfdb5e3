"""What decides a transcript besides its recording: the weights, their precision and the options."""

import hashlib
import inspect
import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from whisperjet.archive.store import digest
from whisperjet.options import Options
from whisperjet.progress import SILENT, Progress

Keywords = dict[str, Any]


def split_keywords(keywords: Keywords) -> tuple[Keywords, Keywords]:
    """Those of `load`, and the options that are not at their defaults."""
    from whisperjet.api import load

    loading = {name: keywords[name] for name in keywords.keys() & inspect.signature(load).parameters}
    values = vars(Options.of({name: keywords[name] for name in keywords.keys() - loading}))
    return loading, {each.name: values[each.name] for each in fields(Options) if values[each.name] != each.default}


def recipe_of(loading: Keywords, options: Keywords, progress: Progress = SILENT) -> str:
    """The same on any machine and under any name of the model. A source is converted if need be, but not loaded."""
    from whisperjet.checkpoint.files import read_json

    manifest_path, precision = _manifest_of(loading, progress)
    manifest = read_json(manifest_path)
    files = sorted(path for path in manifest_path.parent.iterdir() if _is_read(path, manifest_path, manifest))
    # Folding is calibrated, so two conversions of the same weights may differ in it.
    settings = manifest["settings"] | {"folding": None}
    parts = [list(map(_file_digest, files)), settings, precision or manifest["precision"], options]
    return digest(json.dumps(parts, sort_keys=True, default=str))


def _manifest_of(loading: Keywords, progress: Progress) -> tuple[Path, str | None]:
    """The manifest of the folder that `load` would open, and the precision asked of it."""
    from whisperjet.backends.choose import choose, stored_precision
    from whisperjet.backends.onnx import folder as exports
    from whisperjet.backends.torch.devices import cuda_available
    from whisperjet.checkpoint import cached_folder
    from whisperjet.checkpoint.folder import MANIFEST
    from whisperjet.checkpoint.location import locate
    from whisperjet.conversion import Finisher

    model, revision, cache_dir = loading["model"], loading.get("revision"), loading.get("cache_dir")
    if exports.is_export(os.path.expanduser(model)) and isinstance(folder := locate(model, revision), Path):
        return folder / exports.MANIFEST, loading.get("precision")
    target = choose(*map(loading.get, ("device", "backend", "precision", "threads", "cache_dir")))
    stored = stored_precision(target)
    # The driver of a cluster of GPUs may have none.
    here = target if target.device == "cpu" or cuda_available() else choose("cpu", "numba", stored, None, cache_dir)
    folder = cached_folder(model, stored, Finisher(here, progress), revision, cache_dir, progress)
    return folder / MANIFEST, target.precision


def _is_read(path: Path, manifest_path: Path, manifest: Keywords) -> bool:
    from whisperjet.checkpoint.folder import FOLDER_FILES

    return path != manifest_path and path.is_file() and path.name in manifest.get("files", FOLDER_FILES)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
