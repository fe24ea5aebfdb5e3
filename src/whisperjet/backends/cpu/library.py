"""Compiled kernels: cached on disk, and loaded without Numba."""

import ctypes
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from whisperjet.backends.cpu.paths import PATHS, KernelPath
from whisperjet.errors import DeviceError
from whisperjet.progress import SILENT, Progress

ENTRY = "whisperjet_run"
_DIGEST_BYTES = 32


def target_machine(path: KernelPath, triple: str | None = None, level: int = 2) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    features = ",".join(f"+{name}" for name in path.features)
    return target.create_target_machine(features=features, opt=level, codemodel="jitdefault", jit=True)


class Library:
    """One path's machine code, loaded. `run` is `kernels.dispatch.run`, and releases the GIL."""

    def __init__(self, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(PATHS["portable"]))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._engine.get_function_address(ENTRY))


def load_library(path: KernelPath, folder: Path, progress: Progress = SILENT) -> Library:
    """A cached file starts with its own checksum, so a damaged or half-written one is compiled again, never run."""
    file = folder / f"{path.name}-{_fingerprint()}.bin"
    if (code := _read(file)) is None:
        try:
            code = _compile_once(path, file, progress)
        except OSError as error:
            raise DeviceError(f"can't write kernels to {folder} ({error.strerror}): set WHISPERJET_CACHE") from None
    return Library(code)


def _compile_once(path: KernelPath, file: Path, progress: Progress) -> bytes:
    from tempfile import TemporaryDirectory

    from filelock import FileLock

    file.parent.mkdir(parents=True, exist_ok=True)
    # The output is private, since the compiler of a run that was killed may still be writing its own.
    with FileLock(file.with_suffix(".lock")), TemporaryDirectory(prefix="whisperjet-") as scratch:
        if (code := _read(file)) is None:
            code = _compile(path, Path(scratch, "kernels.o"), progress)
            file.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _fingerprint() -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()}".encode())
    here = Path(__file__).parent
    for source in (
        *sorted(here.glob("kernels/*.py")),
        *(here / f"{name}.py" for name in ("compiler", "layout", "paths", "tiles")),
    ):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _read(file: Path) -> bytes | None:
    stored = file.read_bytes() if file.exists() else b""
    code = stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == stored[:_DIGEST_BYTES] else None


def _compile(path: KernelPath, output: Path, progress: Progress) -> bytes:
    task = f"Compiling {path.name} kernels"
    progress.update(task, 0, None)
    # Numba's own optimisation would be repeated for the path, and the user's Numba settings are not meant for this.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", "whisperjet.backends.cpu.compiler", path.name, str(output)]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"the compiler ended with status {done.returncode}"
        raise DeviceError(f"can't build the {path.name} kernels: {cause}")
    progress.update(task, 1, 1)
    return output.read_bytes()
