"""The command on real Ray clusters, all on loopback."""

import importlib
import json
import re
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


def test_a_file_that_kills_its_workers_is_reported_and_the_job_goes_on(cluster, archive, tmp_path):
    script = f"""
import os
from whisperjet.archive import cluster, run
class Deadly(run.Job):
    def _commit(self, task, result):
        os._exit(1) if task.stem == "0/0" else super()._commit(task, result)
run.Job, cluster.RESTARTS = Deadly, 1
run.transcribe_archive({str(archive[0])!r}, "out", "tiny", ray="auto")
"""
    environment = cluster.driver_environment | {"RAY_ADDRESS": cluster.address}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, timeout=240, check=True)
    made = transcripts(tmp_path / "out")
    report = made.pop(Path("whisperjet-failures.csv"))
    assert re.search(r'0/0\.\w+","its Ray worker kept dying', report)
    assert made and made.items() <= archive[1].items()
    assert len(made) + report.count("kept dying") == FILES


def test_the_examples_of_the_manual(cluster, tmp_path):
    (calls := tmp_path / "calls").mkdir()
    shutil.copy(CLIPS / "morning.flac", calls)
    (calls / "junk.wav").write_text("junk")
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/scaling.md").read_text("utf-8"), re.DOTALL))
    smaller = {"turbo": "tiny", "s3://": f"{tmp_path}/", "size=4": "size=1", "num_gpus": "num_cpus"}
    code = re.sub("|".join(smaller), lambda match: smaller[match[0]], code)
    script = f"from whisperjet.archive.connection import connected\nwith connected({cluster.address!r}): exec({code!r})"
    subprocess.run(
        [sys.executable, "-c", script], env=cluster.driver_environment, cwd=tmp_path, timeout=240, check=True
    )
    assert (tmp_path / "out/morning.txt").read_text() == "Good morning.\n"
    rows = [json.loads(line) for path in tmp_path.glob("text/*") for line in path.read_text().splitlines()]
    bad, good = sorted(rows, key=lambda row: row["duration"])
    assert ("not audio" in bad["error"], good["text"], good["segments"][0]["start"] < 1) == (
        True,
        "Good morning.",
        True,
    )


def test_an_embedded_instance_keeps_to_itself(archive, start, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with start(archive[0], "--ray", "local") as driver:
        midway(driver, tmp_path / "out")
        family = [driver, *driver.children(recursive=True)]
        sockets = [each for each in psutil.net_connections() if each.pid in {process.pid for process in family}]
        log = finish(driver)
    assert all(f"of {FILES} files" in line for line in log.splitlines())
    assert sockets and {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert transcripts(tmp_path / "out") == archive[1]
    assert not psutil.wait_procs(family[1:], 30)[1]
