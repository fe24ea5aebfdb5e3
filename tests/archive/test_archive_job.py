"""Jobs in one process, with the real tiny model."""

import errno
import json
import os
import shutil
import socket
import zipfile
from contextlib import nullcontext
from pathlib import Path

import fsspec
import numpy as np
import pytest

from whisperjet import MissingExtraError, OptionError, WhisperjetError
from whisperjet.archive import Transcriber, transcribe_archive
from whisperjet.archive.cluster import batches, plan_engines
from whisperjet.archive.locations import Local, Stamp
from whisperjet.archive.names import Task
from whisperjet.archive.recipe import recipe_of
from whisperjet.archive.sources import Source
from whisperjet.archive.store import Store
from whisperjet.checkpoint import cached_folder
from whisperjet.transcribe.subtitles import Layout

CLIP = Path(__file__).parents[1] / "clips/morning.flac"
TEXT = "Good morning.\n"


@pytest.fixture
def job(tmp_path, monkeypatch, loaded):
    """Runs on `in`, which holds a.flac and sub/b.flac. Gives the numbers transcribed, skipped and failed."""
    model = loaded()

    def job(inputs="in", output="out", **keywords):
        job.tally = transcribe_archive(inputs, output, "tiny", device="cpu", **{"language": "en"} | keywords)
        return job.tally.transcribed, job.tally.skipped, job.tally.failed

    def load(**_):
        job.loads += 1
        return nullcontext(model)

    job.loads = 0
    monkeypatch.setattr("whisperjet.load", load)
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    for name in ("a", "sub/b"):
        shutil.copy(CLIP, f"in/{name}.flac")
    return job


def visible(folder="out"):
    names = (path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith(".whisperjet/"))


def test_only_what_changed_is_redone(job):
    assert job() == (2, 0, 0)
    assert (visible(), Path("out/sub/b.txt").read_text()) == (["a.txt", "sub/b.txt"], TEXT)
    assert (job(), job(batch_size=3), job.loads) == ((0, 2, 0), (0, 2, 0), 1)
    os.remove("out/a.txt")
    assert job() == (1, 1, 0)
    os.utime("in/a.flac", (5, 5))
    assert job() == (1, 1, 0)
    assert job(formats=["txt", "srt"]) == (2, 0, 0)
    assert job() == (0, 2, 0)
    assert job(formats="srt", layout=Layout(line_width=5)) == (2, 0, 0)
    assert job(vad=False) == (2, 0, 0)


def test_a_model_is_known_by_its_weights(job):
    copy = shutil.copytree(cached_folder("tiny", "int8", None), Path("copy"))
    before = recipe_of({"model": "tiny", "device": "cpu"}, {})
    assert recipe_of({"model": copy}, {}) == before != recipe_of({"model": copy, "precision": "float32"}, {})
    with open(copy / "weights.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"1234")
    assert recipe_of({"model": copy}, {}) != before


@pytest.mark.parametrize("left", ["", TEXT[:6]])
def test_a_cut_off_output_is_redone(job, left):
    job()
    Path("out/a.txt").write_text(left)
    assert (job(), Path("out/a.txt").read_text()) == ((1, 1, 0), TEXT)


def test_cut_off_json_is_redone_under_another_path(job):
    job(formats="json")
    os.truncate("out/a.json", 50)
    Path("out/sub/b.json").write_text('{"text": "Hi"}')
    os.rename("in", "moved")
    job("moved", formats="json")
    assert [json.loads(Path("out", name).read_text())["text"] for name in visible()] == [TEXT.strip(), "Hi"]


@pytest.mark.parametrize("correction", ["Good mourning.\n", "Hi", TEXT.strip()])
def test_a_correction_is_kept(job, correction):
    job()
    Path("out/a.txt").write_text(correction)
    job(formats=["txt", "vtt"])
    assert (job(), job.tally.edited) == ((0, 2, 0), 1)
    assert job(vad=False) == (1, 0, 1)
    assert "edited" in job.tally.failures[0].problem
    assert Path("out/a.txt").read_text() == correction
    assert (job(vad=False, overwrite=True), Path("out/a.txt").read_text()) == ((1, 1, 0), TEXT)


def test_a_strangers_file_is_kept(job):
    Path("in/a.txt").write_text("my notes")
    assert (job(output="in"), Path("in/a.txt").read_text()) == ((1, 0, 1), "my notes")
    assert "--overwrite" in Path("in/whisperjet-failures.csv").read_text()


def test_a_name_stays_with_its_recording(job):
    job()
    shutil.copy(CLIP.with_name("kitchen.mp3"), "in/a.mp3")
    assert job() == (1, 2, 0)
    os.remove("in/a.flac")
    assert job() == (0, 2, 0)
    shutil.copy(CLIP.with_name("letter.m4a"), "a.m4a")
    assert job("a.m4a") == (1, 0, 0)
    assert (visible(), Path("out/a.txt").read_text()) == (["a.m4a.txt", "a.mp3.txt", "a.txt", "sub/b.txt"], TEXT)


def test_a_moved_archive_is_still_done(job):
    job()
    os.rename("in", "moved")
    assert job("moved") == (0, 2, 0)


def test_an_archive_is_still_done_by_another_way_to_it(job, monkeypatch, tmp_path):
    job()
    os.symlink("in", "link")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert (job("link"), job("~/in", "~/out")) == ((0, 2, 0), (0, 2, 0))


def test_a_wildcard_that_takes_in_the_transcripts_redoes_nothing(job):
    assert [job(Path("in").glob("a.*"), "in") for _ in range(2)] == [(1, 0, 0), (0, 1, 0)]
    assert job.tally.failures == []
    Path("in/bad.wav").write_text("not audio")
    assert [job(Path("in").glob("*.*"), "in") for _ in range(2)] == [(0, 1, 1)] * 2
    assert len(job.tally.failures) == 1


def test_a_subfolder_on_another_disk(job, monkeypatch):
    rename = os.replace

    def replace(source, target):
        if ("sub" in Path(source).parts) != ("sub" in Path(target).parts):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(source, target)

    monkeypatch.setattr(os, "replace", replace)
    assert (job(), visible(), Path("out/sub/b.txt").read_text()) == ((2, 0, 0), ["a.txt", "sub/b.txt"], TEXT)


def test_failures_are_reported_and_retried(job):
    Path("in/a.flac").write_text("junk")
    Path("out/sub/b.txt").mkdir(parents=True)
    assert job() == (0, 0, 2)
    assert Path("out/whisperjet-failures.csv").read_text().count("flac") == 2
    shutil.copy(CLIP, "in/a.flac")
    os.rmdir("out/sub/b.txt")
    assert (job(), visible()) == ((2, 0, 0), ["a.txt", "sub/b.txt"])


@pytest.mark.parametrize("writes", range(1, 5))
def test_a_disk_that_fills_at_any_write_stops_the_job_and_costs_nothing(job, monkeypatch, writes):
    job(vad=False, formats=["txt", "json"])
    room, write = iter(range(writes)), Local.write_bytes

    def fill(location, data):
        full = next(room, None) is None
        write(location, data[: 3 if full else None])
        if full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(WhisperjetError, match="No space left"):
        patch.setattr(Local, "write_bytes", fill)
        job(formats=["txt", "json"])
    assert not list(Path("out").rglob("*.part"))
    assert job(formats=["txt", "json"]) == ((1, 1, 0) if writes == 4 else (2, 0, 0))
    assert (job(formats=["txt", "json"]), job.tally.edited) == ((0, 2, 0), 0)


def test_what_another_writer_finishes_meanwhile_is_not_redone(job):
    rival = iter([job])
    assert job(watch=lambda _: next(rival, tuple)()) == (0, 2, 0)


def test_what_another_writer_finishes_during_a_check_is_no_strangers_file(job, monkeypatch):
    rival, read_record = iter([job]), Store.read_record
    monkeypatch.setattr(Store, "read_record", lambda *names: (read_record(*names), next(rival, tuple)())[0])
    assert job() == (0, 2, 0)


def test_fsspec_locations(job, tmp_path):
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.write(CLIP, "sub/a[1].flac")
        archive.writestr("bad.wav", "junk")
        archive.writestr("sub/list.txt", "a[1].flac\r\n../gone.wav\r\n")
    output = f"memory://{tmp_path.name}"
    assert [job(f"zip://::{tmp_path}/in.zip", output) for _ in range(2)] == [(1, 0, 1), (0, 1, 1)]
    assert fsspec.filesystem("memory").cat_file(f"{output}/sub/a[1].txt") == TEXT.encode()
    assert job(f"zip://sub/list.txt::{tmp_path}/in.zip", f"file://{tmp_path}/out") == (1, 0, 0)
    assert str(*job.tally.failures) == f"zip://gone.wav::{tmp_path}/in.zip: no such file or folder"
    assert Path("out/a[1].txt").read_text() == TEXT
    with pytest.raises(WhisperjetError, match="nonesuch"):
        job(output="nonesuch://x")


def test_arrow_serves_where_fsspec_lacks_a_driver(job, tmp_path, monkeypatch):
    def missing(url):
        raise ImportError

    monkeypatch.setattr("fsspec.core.url_to_fs", missing)
    assert [job(f"local://{tmp_path}/in", f"local://{tmp_path}/out") for _ in range(2)] == [(2, 0, 0), (0, 2, 0)]
    assert visible() == ["a.txt", "sub/b.txt"]


def test_the_class_for_map_batches(monkeypatch, loaded):
    model = loaded()
    monkeypatch.setattr("whisperjet.load", lambda **_: model)
    transcriber = Transcriber("tiny", word_timestamps=True)
    rows = transcriber({"path": np.array(["a", "b"]), "bytes": np.array([CLIP.read_bytes(), b"junk"], object)})
    assert list(rows) == ["path", "text", "language", "duration", "segments", "error"]
    assert (rows["text"], rows["language"], rows["error"][0]) == ([TEXT.strip(), ""], ["en", ""], "")
    assert (rows["segments"][0][0]["words"][0]["text"], "not audio" in rows["error"][1]) == (" Good", True)
    rows = transcriber({"path": np.array(["memory://gone.wav", str(CLIP)])})
    assert (rows["error"][0], rows["text"][1]) == ("memory://gone.wav: no such file or folder", TEXT.strip())


def test_clusters_that_cannot_be_used(job, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{closed.getsockname()[1]}")
        for ray in (address, "auto"):
            with pytest.raises(WhisperjetError, match=f"can't reach a Ray cluster at {address}"):
                job(ray=ray)
    with pytest.raises(OptionError, match="HOST:PORT"):
        job(ray="127.0.0.1")
    monkeypatch.setattr("whisperjet.archive.connection.find_spec", lambda _: None)
    with pytest.raises(MissingExtraError, match=r"\[ray\]"):
        job(ray="local")


def test_engines_follow_the_cluster():
    nodes = [{"CPU": 2}, {"CPU": 16}, {"CPU": 16}, {}]
    assert plan_engines(nodes, {}) == ({"device": "cpu", "threads": 16}, 2, {"num_cpus": 16})
    assert plan_engines(nodes, {"threads": 2})[1] == 17
    assert plan_engines([*nodes, {"CPU": 8, "GPU": 4}], {}) == ({"device": "cuda"}, 4, {"num_gpus": 1, "num_cpus": 0})
    for impossible in ({"device": "cuda"}, {"device": "cuda:1"}, {"threads": 17}):
        with pytest.raises(WhisperjetError):
            plan_engines(nodes, impossible)


@pytest.mark.parametrize("count", [1, 2, 7, 5000])
def test_batches_hold_every_task_and_reach_every_engine(count):
    sizes = np.random.default_rng(count).lognormal(13, 2, count).astype(int) + 1
    tasks = [Task(Source(None, Stamp(size, ""), ""), str(index), "") for index, size in enumerate(sizes)]
    split = list(batches(tasks, 4, 64, 2**25))
    assert [task for batch in split for task in batch] == tasks
    assert len(split) >= min(count, 4)
    assert all(len(each) == 1 or sum(task.source.stamp.size for task in each) <= 2**25 for each in split)
