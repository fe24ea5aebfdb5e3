"""The errors that users can act on. Each message is one line that names the cause."""


class WhisperjetError(Exception):
    """The base of every error that whisperjet raises on purpose."""


class AudioError(WhisperjetError):
    """A recording can't be read."""


class ModelError(WhisperjetError):
    """A model can't be found, read or converted."""


class OptionError(WhisperjetError, ValueError):
    """An option or argument is invalid, or this model can't honour it."""


class DeviceError(WhisperjetError):
    """A device, or the software that drives it, is missing or misbehaves."""


class TooLargeError(WhisperjetError):
    """An input is past a stated limit on its size or duration."""


class BusyError(WhisperjetError):
    """A server has no room for another request just now."""


class ShuttingDownError(WhisperjetError):
    """A server is finishing the work that it has accepted, and takes no more."""


class MissingExtraError(WhisperjetError, ImportError):
    """A feature needs packages that the plain install leaves out."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)

    def __str__(self) -> str:
        feature, extra = self.args
        packages = " ".join(f'"{package}"' for package in _packages_of(extra))
        return f"{feature} needs the [{extra}] extra" + (f": run pip install {packages}" if packages else "")


def _packages_of(extra: str) -> list[str]:
    """Naming these is right however whisperjet was installed, even if its clone or wheel is gone."""
    from importlib.metadata import PackageNotFoundError, requires

    try:
        lines = [line.partition(";") for line in requires("whisperjet") or []]
    except PackageNotFoundError:
        return []
    return [package for package, _, marker in lines if marker.strip() == f"extra == '{extra}'"]
