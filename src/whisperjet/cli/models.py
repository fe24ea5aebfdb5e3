"""The flags that choose and load a model, shared by every command that runs one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import whisperjet
from whisperjet.cli.flags import Group, changed
from whisperjet.errors import OptionError
from whisperjet.options import Options
from whisperjet.progress import Progress


def _flag(help: str, default: Any = None, **spelling: Any) -> Any:
    return field(default=default, metadata={"help": help, **spelling})


@dataclass(frozen=True)
class SourceChoice:
    revision: str | None = _flag("A Hugging Face branch, tag or commit.")
    cache_dir: Path | None = _flag("Where converted models are kept.", metavar="DIR")  # noqa: RUF009


@dataclass(frozen=True)
class _Name:
    model: str = _flag(
        "A size name, Hugging Face id, checkpoint, converted folder or export.", "turbo", flags=("--model", "-m")
    )


@dataclass(frozen=True)
class ModelChoice(SourceChoice, _Name):
    precision: str | None = _flag(
        "float32, float16, int8 or int4; on a GPU also bfloat16 or float8. "
        "By default a folder's own, or else int8 on a CPU and float16 on a GPU."
    )
    device: str | None = _flag("cpu, cuda or cuda:N. By default, the best one present.")
    backend: str | None = _flag("numba, torch, or an ONNX export's provider. By default, the device's fastest.")
    threads: int | None = _flag("CPU threads. By default, one for each core that may be used.")
    memory: int | None = _flag("The budget for attention caches.", metavar="MB")
    batch_size: int | None = _flag("The most windows in flight. By default, as many as help.")
    static_batches: bool = _flag("Let a batch drain before the next one starts.", False)

    def __post_init__(self) -> None:
        for name in ("threads", "memory", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise OptionError(f"{name} must be 1 or more, not {value}")

    @property
    def keywords(self) -> dict[str, Any]:
        """For `load`, which counts memory in bytes."""
        return vars(self) | {"memory": self.memory and self.memory * 10**6}

    def load(self, progress: Progress, only: Literal["encoder", "decoder"] | None = None) -> "whisperjet.Model":
        return whisperjet.load(**self.keywords, only=only, progress=progress)


def check_before_download(model: str, options: Options) -> None:
    """An official model's languages and tasks are known ahead. A fine-tune may add languages, so it must be read."""
    from whisperjet.checkpoint.location import official_name
    from whisperjet.checkpoint.synthetic import outline
    from whisperjet.transcribe.plan import Plan

    asked = Options(language=options.language, task=options.task, multilingual=options.multilingual)
    if changed(asked) and (size := official_name(model)):
        Plan(outline(size), asked)


ModelFlags = Annotated[ModelChoice, Group("Model")]
SourceFlags = Annotated[SourceChoice, Group("Model")]
