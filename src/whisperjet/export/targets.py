"""`export_model`: what each target takes, how it is written, and the check that it says the same thing."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from whisperjet import calibration
from whisperjet.api import load
from whisperjet.audio.sample import sample_audio
from whisperjet.backends.choose import choose, make_runner
from whisperjet.backends.onnx.contract import GRAPHS
from whisperjet.backends.onnx.folder import is_export, is_only_an_export, write_manifest, write_side_files
from whisperjet.backends.onnx.tensorrt import builder_name, import_tensorrt
from whisperjet.backends.torch.devices import cuda_available
from whisperjet.checkpoint import PRECISIONS, Checkpoint, cached_folder, open_folder, staged_directory
from whisperjet.checkpoint.location import locate
from whisperjet.conversion import ALIKE, Finisher, divergence_limit, is_the_sample, likeness
from whisperjet.errors import ModelError, OptionError
from whisperjet.export import triton
from whisperjet.model import Model
from whisperjet.options import Options
from whisperjet.progress import SILENT, Progress
from whisperjet.transcribe.plan import Plan


@dataclass(frozen=True, eq=False)
class Job:
    source: Checkpoint
    folder: Path
    name: str
    """What `folder` will be called once it is in place."""
    precision: str
    task: str
    cache_dir: str | os.PathLike[str] | None
    progress: Progress

    @property
    def stored(self) -> Checkpoint:
        return self.source.at_precision(self.precision)

    def native(self) -> Model:
        target = choose("cpu", "numba", cache_dir=self.cache_dir)
        return Model(self.source, make_runner(self.source, target, progress=self.progress))


@dataclass(frozen=True)
class Exporter:
    precisions: tuple[str, ...]
    """The default first."""
    require: Callable[[], object]
    """Fails at once if a package is missing."""
    write: Callable[[Job], None]
    check: Callable[[Job], None]


def export_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    to: str = "onnx",
    precision: str | None = None,
    language: str | None = None,
    task: str = "transcribe",
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: Progress = SILENT,
) -> Path:
    """Writes a complete folder for another runtime. `output` must be new, empty, or an earlier export."""
    exporter = _exporter(to, precision, language, task)
    output = Path(output).expanduser()
    if is_export(os.path.expanduser(model)) and isinstance(location := locate(model, revision), Path):
        raise ModelError(f"{location} is already an export: export its source instead")
    exporter.require()
    with staged_directory(output, replaceable=_replaceable) as staged:
        finish = Finisher(choose("cpu", "numba", "float32", cache_dir=cache_dir), progress)
        source = open_folder(cached_folder(model, "float32", finish, revision, cache_dir, progress))
        precision = _precision(exporter, source, precision)
        settings = replace(
            source.settings, language=Plan(source, Options.of({"language": language, "task": task})).language
        )
        name = os.path.basename(os.path.abspath(output))
        job = Job(replace(source, settings=settings), staged, name, precision, task, cache_dir, progress)
        for done, stage in enumerate((exporter.write, exporter.check)):
            progress.update(f"Exporting {source.name} to {to}", done, 2)
            stage(job)
        progress.update(f"Exporting {source.name} to {to}", 2, 2)
    return output


def _replaceable(folder: Path) -> bool:
    return is_only_an_export(folder) and not triton.has_additions(folder)


def _exporter(to: str, precision: str | None, language: str | None, task: str) -> Exporter:
    if to not in EXPORTERS:
        raise OptionError(f"a model can be exported to {', '.join(EXPORTERS)}, not to {to!r}")
    known = EXPORTERS[to].precisions
    if precision not in (None, *known):
        raise OptionError(f"{to} has no precision {precision!r}: choose from {', '.join(known)}")
    if language is not None and to == "sherpa":
        raise OptionError("sherpa-onnx takes the language when it runs: leave it out of the export")
    if task != "transcribe" and to != "torchscript":
        raise OptionError(f"a {to} export takes the task when it runs: leave it out of the export")
    return EXPORTERS[to]


def _precision(exporter: Exporter, source: Checkpoint, asked: str | None) -> str:
    """Quantised weights are exported only as they are."""
    own, wanted = source.precision, asked or exporter.precisions[0]
    if own not in ("int8", "int4"):
        return wanted
    if own in exporter.precisions and asked in (None, own):
        return own
    other = f", or ask for precision {own}" if own in exporter.precisions else ""
    raise OptionError(f"this folder holds {own} weights: for {wanted}, export {source.name}, its source{other}")


def _write_onnx(job: Job) -> None:
    from whisperjet.export.graphs import write_graphs

    activations = "float16" if job.precision == "float16" else "float32"
    write_graphs(job.stored, job.folder, activations)
    write_side_files(job.source, job.folder)
    write_manifest(job.source, job.folder, "onnx", job.precision, activations=activations)


def _write_tensorrt(job: Job) -> None:
    from whisperjet.export.graphs import write_graphs
    from whisperjet.export.tensorrt import build_engine

    trt = import_tensorrt()
    with tempfile.TemporaryDirectory(dir=job.folder) as graphs:
        write_graphs(job.stored, Path(graphs), "float16", fixed_context=True)
        for done, name in enumerate(GRAPHS):
            job.progress.update("Building engines", done, len(GRAPHS))
            build_engine(trt, Path(graphs, f"{name}.onnx"), job.folder / f"{name}.engine", job.source.dims)
    job.progress.update("Building engines", len(GRAPHS), len(GRAPHS))
    write_side_files(job.source, job.folder)
    write_manifest(job.source, job.folder, "tensorrt", job.precision, activations="float16", builder=builder_name(trt))


def _write_sherpa(job: Job) -> None:
    from whisperjet.export.sherpa import write_sherpa

    write_sherpa(job.stored, job.folder)
    write_manifest(job.source, job.folder, "sherpa", job.precision)


def _write_torchscript(job: Job) -> None:
    from whisperjet.export.torchscript import write_torchscript

    language = job.source.settings.language
    write_torchscript(job.source, job.folder, precision=job.precision, language=language, task=job.task, name=job.name)
    write_manifest(job.source, job.folder, "torchscript", job.precision, task=job.task)


def _write_triton(job: Job) -> None:
    triton.write_repository(job.source, job.folder, job.precision, job.progress)
    write_manifest(job.source, job.folder, "triton", job.precision, converted=triton.CONVERTED.as_posix())


def _check_loaded(job: Job) -> None:
    folded = job.source.settings.folding
    with job.native() as native:
        sample = calibration.listen(native, sample_audio(), padding="fold")
        expected = calibration.forced_logits(native, sample, folded)
    del native  # Its weights are the largest thing in memory.
    with load(job.folder, cache_dir=job.cache_dir) as exported:
        kl = float(calibration.divergence(expected, calibration.forced_logits(exported, sample, folded)).mean())
        text = calibration.listen(exported, sample.samples, padding="fold").result.text
    _judge(job, text, sample.result.text, kl <= divergence_limit(job.precision))


def _check_tensorrt(job: Job) -> None:
    if cuda_available():
        return _check_loaded(job)
    return job.progress.note("The engines are built but not checked, which needs a GPU and the cuda extra")


def _check_sherpa(job: Job) -> None:
    from whisperjet.export.sherpa import transcribe_sherpa

    if not find_spec("sherpa_onnx"):
        return job.progress.note("The export is written but not checked, which needs the sherpa-onnx package")
    language = job.source.settings.language if job.source.vocabulary.multilingual else None
    return _check_text(job, transcribe_sherpa(job.folder, [sample_audio()], language or "")[0])


def _check_torchscript(job: Job) -> None:
    from whisperjet.export.torchscript import transcribe_torchscript

    _check_text(job, transcribe_torchscript(job.folder, sample_audio()))


def _check_text(job: Job, text: str) -> None:
    with job.native() as native:
        plain = {"timestamps": False, "padding": "full", "temperature": 0.0, "vad": False}
        expected = native.transcribe(sample_audio(), task=job.task, **plain).text
    close, foreign = likeness(text, expected) >= ALIKE, job.source.settings.language not in (None, "en")
    if foreign and not close:
        return job.progress.note(
            "The export runs, but the English sample clip can't check it: use whisperjet verify with your recordings"
        )
    return _judge(job, text, expected, close)


def _judge(job: Job, text: str, expected: str, close: bool) -> None:
    heard = f"hears the sample clip as {text.strip()!r}, and its source as {expected.strip()!r}"
    if not close:
        raise ModelError(f"the {job.precision} export of {job.source.name} is wrong: it {heard}; try another precision")
    if text.strip() == expected.strip():
        job.progress.note("Checked: the export gives its source's text for the sample clip")
    elif is_the_sample(expected):
        job.progress.note(f"The export {heard}")
    else:
        job.progress.note("Checked: the export is close to its source on the sample clip")


def _module(name: str) -> Callable[[], object]:
    return lambda: import_module(f"whisperjet.export.{name}")


EXPORTERS = {
    "onnx": Exporter(PRECISIONS, _module("graphs"), _write_onnx, _check_loaded),
    "tensorrt": Exporter(
        ("float16", "int8", "int4"), lambda: (import_tensorrt(), _module("graphs")()), _write_tensorrt, _check_tensorrt
    ),
    "sherpa": Exporter(("float32", "int8"), _module("sherpa"), _write_sherpa, _check_sherpa),
    "torchscript": Exporter(("float32", "float16"), _module("torchscript"), _write_torchscript, _check_torchscript),
    "triton": Exporter(("int8", "float16", "float32", "int4"), _module("triton"), _write_triton, _check_loaded),
}
