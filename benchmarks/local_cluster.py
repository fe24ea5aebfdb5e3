"""A Ray cluster of two one-core nodes on this machine's loopback address. Run as a script, this is its process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from whisperjet.archive.connection import head_environment, on_loopback
from whisperjet.checkpoint import cache_directory


@dataclass
class LocalCluster:
    address: str
    driver_environment: dict[str, str]
    process: psutil.Process

    def engines(self) -> list[psutil.Process]:
        found = []
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * " ".join(process.cmdline()).startswith("ray::MapWorker")
        return found


@contextmanager
def local_cluster() -> Iterator[LocalCluster]:
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        head = head_environment(Path(home))
        own = {"RAY_AUTH_TOKEN": head["RAY_AUTH_TOKEN"], "RAY_TMPDIR": home}
        shared = {**os.environ, **own, "WHISPERJET_CACHE": str(cache_directory(None))}
        shared.pop("RAY_ADDRESS", None)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen([sys.executable, __file__], env=shared | head, cwd=home, **pipes) as process:
            try:
                if not (address := process.stdout.readline().strip()):
                    raise RuntimeError("Ray did not start")
                yield LocalCluster(address, shared, process)
            finally:
                kill_tree(process)


def kill_tree(root: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()


def serve() -> None:
    from ray.cluster_utils import Cluster

    with on_loopback():
        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(num_cpus=1, resources={"TPU": 0}, include_dashboard=False, node_ip_address="127.0.0.1")
        print(cluster.address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    serve()
