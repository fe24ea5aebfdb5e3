"""The converted folder, as docs/format.md describes it."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from whisperjet.checkpoint import checksums
from whisperjet.checkpoint.files import read_json
from whisperjet.checkpoint.layout import check_precision, matrix_kind, matrix_shapes, vector_sizes
from whisperjet.checkpoint.matrix import GROUP, Matrix
from whisperjet.checkpoint.model import Checkpoint, Settings
from whisperjet.checkpoint.safetensors_file import SafetensorsFile, Spec, write_safetensors
from whisperjet.checkpoint.validity import check_contents, check_dims
from whisperjet.checkpoint.vocabulary import VOCABULARY_FILES, Vocabulary
from whisperjet.dims import Dims
from whisperjet.errors import ModelError
from whisperjet.folding import Folding
from whisperjet.progress import SILENT, Progress

FORMAT_VERSION = 1
MANIFEST = "whisperjet.json"
WEIGHTS = "weights.safetensors"
_CONTENTS = (WEIGHTS, *VOCABULARY_FILES)
FOLDER_FILES = (MANIFEST, *_CONTENTS)
_DTYPES = {"float32": "F32", "float16": "F16", "int8": "I8", "int4": "U8"}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}


def is_converted(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST))


def write_folder(
    checkpoint: Checkpoint,
    folder: str | os.PathLike[str],
    precision: str,
    progress: Progress = SILENT,
    compact: bool = False,
) -> None:
    """Writes in place, with the manifest last. `compact` stores the embedding as int8."""
    stored, folder = checkpoint.at_precision(precision, compact), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    specs = _specs(stored.dims, stored.tied, precision, compact)
    write_safetensors(folder / WEIGHTS, specs, _arrays(stored, progress))
    stored.vocabulary.save(folder)
    manifest = {
        "format_version": FORMAT_VERSION,
        "name": stored.name,
        "precision": precision,
        "compact": compact,
        "tied": stored.tied,
        "dims": asdict(stored.dims),
        "settings": asdict(stored.settings),
        checksums.FIELD: {name: checksums.file_checksum(folder / name) for name in _CONTENTS},
    }
    _write_manifest(folder, manifest)


def write_settings(folder: str | os.PathLike[str], settings: Settings) -> None:
    _write_manifest(Path(folder), _read_manifest(Path(folder)) | {"settings": asdict(settings)})


def open_folder(path: str | os.PathLike[str]) -> Checkpoint:
    folder = Path(path)
    manifest = _read_manifest(folder)

    def read_matrix(name: str) -> Matrix:
        values, scales = f"{name}.weight", f"{name}.scales"
        kind = _KINDS[weights.specs[values][0]]
        return Matrix(kind, weights.map(values), read_vector(scales) if scales in weights.specs else None)

    def read_vector(name: str) -> np.ndarray:
        vector = weights.map(name).astype(np.float32)
        if not np.isfinite(vector).all() or (name.endswith(".scales") and vector.min() <= 0):
            raise _damaged(folder, f"{name} has an impossible value")
        return vector

    with _reporting_damage(folder):
        weights = SafetensorsFile(folder / WEIGHTS)
        _compare_checksums(folder, manifest)
        dims, tied, precision = Dims(**manifest["dims"]), manifest["tied"], manifest["precision"]
        check_precision(precision)
        check_dims(dims)
        if weights.specs != _specs(dims, tied, precision, manifest["compact"]):
            raise ValueError(f"the tensors in {WEIGHTS} are not those that {MANIFEST} describes")
        vocabulary, settings = Vocabulary.load(folder), settings_from_json(manifest["settings"])
        checkpoint = Checkpoint(manifest["name"], dims, precision, vocabulary, settings, read_matrix, read_vector, tied)
        check_contents(checkpoint)
        return checkpoint


def is_intact(folder: Path) -> bool:
    """Whether every file is there, and matches any checksum that it has."""
    try:
        with _reporting_damage(folder):
            _compare_checksums(folder, _read_manifest(folder))
    except ModelError:
        return False
    return all(os.path.isfile(folder / name) for name in FOLDER_FILES)


def settings_from_json(fields: dict[str, Any]) -> Settings:
    """The inverse of `dataclasses.asdict`."""
    folding = fields["folding"]
    tuples: dict[str, Any] = {
        "alignment_heads": tuple((layer, head) for layer, head in fields["alignment_heads"]),
        "suppress_tokens": tuple(fields["suppress_tokens"]),
        "folding": folding and Folding.from_json(folding),
    }
    return Settings(**fields | tuples)


def _specs(dims: Dims, tied: bool, precision: str, compact: bool) -> dict[str, Spec]:
    specs: dict[str, Spec] = {}
    for name, (n, k) in matrix_shapes(dims, tied).items():
        kind = matrix_kind(name, precision, compact)
        specs[f"{name}.weight"] = (_DTYPES[kind], (n, k // 2 if kind == "int4" else k))
        if kind in ("int8", "int4"):
            specs[f"{name}.scales"] = ("F32", (n, 1)) if kind == "int8" else ("F16", (n, k // GROUP))
    return specs | {name: ("F32", (size,)) for name, size in vector_sizes(dims).items()}


def _arrays(checkpoint: Checkpoint, progress: Progress) -> Iterator[np.ndarray]:
    sizes = {name: math.prod(shape) for name, shape in matrix_shapes(checkpoint.dims, checkpoint.tied).items()}
    task, done, total = f"Converting {checkpoint.name}", 0, sum(sizes.values())
    for name, size in sizes.items():
        progress.update(task, done, total)
        matrix = checkpoint.matrix(name)
        yield matrix.values
        if matrix.scales is not None:
            yield matrix.scales
        done += size
    yield from map(checkpoint.vector, vector_sizes(checkpoint.dims))
    progress.update(task, total, total)


def _compare_checksums(folder: Path, manifest: dict[str, Any]) -> None:
    if (stored := manifest.get(checksums.FIELD)) is None:
        return
    if stored[MANIFEST] != checksums.manifest_checksum(manifest):
        raise ValueError(f'{MANIFEST} fails its checksum; if you edited it, remove its "{checksums.FIELD}" instead')
    for name in _CONTENTS:
        if stored[name] != checksums.file_checksum(folder / name):
            raise ValueError(f"{name} fails its checksum")


@contextmanager
def _reporting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ModelError, OSError, LookupError, AttributeError, TypeError, ValueError) as error:
        if isinstance(denied := error.__context__ or error, PermissionError):
            raise ModelError(f"can't read {denied.filename}: {denied.strerror}") from None
        raise _damaged(folder, f"{error} is missing" if isinstance(error, KeyError) else error) from None


def _damaged(folder: Path, cause: object) -> ModelError:
    return ModelError(f"{folder} is damaged ({cause}): delete it, and copy or convert the model again")


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not is_converted(folder):
        raise ModelError(f"{folder} is not a converted model: it has no {MANIFEST}")
    with _reporting_damage(folder):
        manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version")
    if version != FORMAT_VERSION:
        raise ModelError(
            f"{folder} has format version {version!r}, and this whisperjet reads version {FORMAT_VERSION}: "
            "upgrade whisperjet, or convert the model again"
        )
    return manifest


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    if checksums.FIELD in manifest:
        manifest[checksums.FIELD][MANIFEST] = checksums.manifest_checksum(manifest)
    draft = folder / f".{MANIFEST}.{os.getpid()}"
    draft.write_text(json.dumps(manifest, indent=1, default=int) + "\n", "utf-8")
    draft.replace(folder / MANIFEST)
