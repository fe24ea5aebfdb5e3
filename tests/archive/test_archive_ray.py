"""The command on real Ray clusters, all on loopback."""

import importlib
import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from whisperjet.archive import transcribe_archive
from whisperjet.audio.files import find_recordings
from whisperjet.checkpoint import cached_folder

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
CLIPS = ROOT / "tests/clips"
FILES = 60


@pytest.fixture(scope="module")
def clusters():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return importlib.import_module("local_cluster")


@pytest.fixture(scope="module")
def cluster(clusters):
    with clusters.local_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """A folder of recordings, and what one process makes of it."""
    root, clips = tmp_path_factory.mktemp("archive"), find_recordings(CLIPS)
    for index in range(FILES):
        (folder := root / "in" / str(index // 10)).mkdir(parents=True, exist_ok=True)
        shutil.copy(clip := clips[index % len(clips)], folder / f"{index}{clip.suffix}")
    transcribe_archive(root / "in", root / "out", "tiny", device="cpu")
    return root / "in", transcripts(root / "out")


@pytest.fixture
def start(clusters, tmp_path):
    @contextmanager
    def start(folder, *flags, cluster=None):
        command = [sys.executable, "-m", "whisperjet", "transcribe", folder, "-o", "out", "-m", "tiny", *flags]
        command += ["--ray", cluster.address] if cluster else []
        environment = cluster and cluster.driver_environment
        with psutil.Popen(command, env=environment, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as driver:
            try:
                yield driver
            finally:
                clusters.kill_tree(driver)

    return start


def transcripts(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".whisperjet" not in path.parts)
    return {path.relative_to(folder): path.read_text() for path in files}


def finish(driver, status=0):
    log = driver.communicate(timeout=240)[1]
    assert driver.returncode == status, log
    return log


def written(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*.txt")}


def midway(driver, folder):
    deadline = time.monotonic() + 240
    while len(written(folder)) < FILES // 4:
        assert driver.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def test_two_nodes_agree_with_one_process_though_a_worker_is_killed(cluster, archive, start, tmp_path):
    with start(archive[0], cluster=cluster) as driver:
        midway(driver, out := tmp_path / "out")
        first, second = cluster.engines()
        assert first.ppid() != second.ppid()
        first.kill()
        before = written(out)
        assert f"{FILES} of {FILES} files" in finish(driver)
    assert len(before) < FILES
    assert transcripts(out) == archive[1]
    assert before.items() <= written(out).items()


@pytest.mark.parametrize("on_ray", [True, False])
def test_a_killed_driver_is_resumed(cluster, archive, start, tmp_path, on_ray):
    with start(archive[0], cluster=cluster if on_ray else None) as driver:
        midway(driver, out := tmp_path / "out")
        driver.kill()
    assert not psutil.wait_procs(cluster.engines(), 60)[1]
    before = written(out)
    assert len(before) < FILES
    with start(archive[0], cluster=cluster if on_ray else None) as driver:
        assert f"({len(before)} already done)" in finish(driver)
    assert transcripts(out) == archive[1]
    assert before.items() <= written(out).items()


@pytest.mark.parametrize(("hidden", "cause"), [("model", "put it on every node"), ("output", "all nodes share")])
def test_what_only_the_driver_can_see(cluster, archive, start, tmp_path, hidden, cause):
    (tmp_path / "model").symlink_to(cached_folder("tiny", "int8", None))
    flags = ("-m", "/proc/self/cwd/model") if hidden == "model" else ("-o", "memory://out")
    with start(CLIPS / "morning.flac", *flags, cluster=cluster) as driver:
        assert cause in finish(driver, 1).splitlines()[-1]


def test_a_pipeline_of_ones_own(cluster, archive):
    script = f"""
import json, ray
from whisperjet.archive import Transcriber
from whisperjet.archive.connection import connected
with connected({cluster.address!r}):
    rows = ray.data.from_items([{{"path": "/gone.wav"}}, {{"path": {str(CLIPS / "morning.flac")!r}}}])
    pool = ray.data.ActorPoolStrategy(size=1)
    rows = rows.map_batches(Transcriber, fn_constructor_args=["tiny"], compute=pool, num_cpus=1, batch_size=1)
    print(json.dumps(sorted(rows.take_all(), key=lambda row: row["duration"])))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=cluster.driver_environment, timeout=240)
    bad, good = json.loads(output.splitlines()[-1])
    assert (bad["error"], good["text"], good["segments"][0]["start"] < 1) == (
        "/gone.wav: no such file",
        "Good morning.",
        True,
    )


def test_an_embedded_instance_keeps_to_itself(archive, start, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with start(archive[0], "--ray", "local") as driver:
        midway(driver, tmp_path / "out")
        family = [driver, *driver.children(recursive=True)]
        sockets = [each for each in psutil.net_connections() if each.pid in {process.pid for process in family}]
        finish(driver)
    assert sockets and {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert transcripts(tmp_path / "out") == archive[1]
    assert not psutil.wait_procs(family[1:], 30)[1]
