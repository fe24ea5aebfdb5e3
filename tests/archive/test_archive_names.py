"""Finding recordings, and naming their outputs."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whisperjet.archive.locations import Remote, Stamp, locate
from whisperjet.archive.names import assign_names
from whisperjet.archive.sources import Source, find_sources
from whisperjet.archive.store import Store
from whisperjet.archive.tally import Failure, failure_report


@pytest.fixture
def stems(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def stems(files, inputs):
        for file in map(Path, files):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("x")
        named, failures = list(map(locate, inputs)), []
        tasks = assign_names(find_sources(named, failures.append), Store(locate("out")), named)
        return [task.stem for task in tasks] + list(map(str, failures))

    return stems


@pytest.mark.parametrize(
    ("files", "inputs", "expected"),
    [
        (["x/a.wav", "y/b.v2.mp3"], None, ["a", "b.v2"]),
        (["a.wav", "a.mp3", "b.wav"], None, ["a.wav", "a.mp3", "b"]),
        (["trip/day1/a.wav", "trip/day2/a.wav"], None, ["day1/a", "day2/a"]),
        (["A.wav", "a.wav"], None, ["A.wav", "a.wav-2"]),
        (["in/a.wav", "in/x/b.mp3", "in/x/b.wav", "in/.c.wav", "in/d.pdf"], ["in"], ["a", "x/b.mp3", "x/b.wav"]),
        (["in/AC\\DC.wav", "in/a: b\n.wav"], ["in"], ["AC\\DC", "a: b\n"]),
        (["x/a.wav", "y/z/b.wav"], ["x", "y/", "x/a.wav"], ["x/a", "y/z/b"]),
    ],
)
def test_names(stems, files, inputs, expected):
    assert stems(files, inputs or files) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.txt", "a.wav\nsub/b, c.wav"),
        ("m.txt", '\ufeff# calls\r\n"a.wav"\r\n\r\n .\\sub\\b, c.wav \r\na.wav\r\n'),
        ("m.csv", 'a.wav\r\n"sub/b, c.wav"\r\n'),
        ("m.csv", '\ufeffFile Name\r\na.wav\r\n"sub/b, c.wav"\r\n'),
        ("m.CSV", "Calls;\n;\npath;\na.wav;\nsub/b, c.wav;\n"),
        ("m.tsv", "text\taudio\nYes\ta.wav\n\tsub/b, c.wav\n"),
        ("m.jsonl", '\ufeff{"audio_filepath": "a.wav"}\r\n{"path": "sub/b, c.wav", "text": "No"}'),
    ],
)
def test_manifests_as_people_save_them(stems, name, text):
    Path("set").mkdir()
    Path("set", name).write_bytes(text.encode())
    assert stems(["set/a.wav", "set/sub/b, c.wav"], [f"set/{name}"]) == ["a", "sub/b, c"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a.wav,Yes\n", "no header row"),
        ("a.wav".encode("utf-16"), "UTF-8"),
        (b"audio\n", "names no recordings"),
        (b"audio\ngone.wav\n", "gone.wav: no such file"),
    ],
)
def test_bad_manifests(stems, data, cause):
    Path("m.csv").write_bytes(data)
    [failure] = stems([], ["m.csv"])
    assert cause in failure


def test_a_manifest_leads_neither_out_of_the_folder_nor_onto_itself(stems, tmp_path):
    Path("out").mkdir()
    listed = ["../x/a.wav", tmp_path / "b.wav", tmp_path / "out/c.wav", ".whisperjet/d.wav", "list.wav"]
    Path("out/list.txt").write_text("\n".join(map(str, listed)))
    expected = ["x/a", str(tmp_path / "b")[1:], "c", "_.whisperjet/d", "list.wav"]
    assert stems([Path("out", name) for name in listed], ["out/list.txt"]) == expected


def test_a_manifest_in_a_linked_folder(stems):
    Path("set/lists").mkdir(parents=True)
    Path("link").symlink_to("set/lists")
    Path("link/m.txt").write_text("../audio/a.wav")
    assert stems(["set/audio/a.wav"], ["link/m.txt"]) == ["audio/a"]


folders = st.sampled_from(["", "x/", "x/y/", "../", "/", "out/"])
names = st.sampled_from(["a", "A.wav", "a.wav", "a.txt", "a.wav.mp3", "a-2.wav", "a.wav.srt", "_...wav"])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(folders, names).map("".join).map(Path), unique_by=Path.resolve, max_size=8))
def test_outputs_are_distinct_inside_the_folder_and_never_inputs(inputs):
    sources = [Source(locate(path), Stamp(1, ""), path.name) for path in inputs]
    stems = [task.stem for task in assign_names(sources, Store(locate("out")))]
    outputs = [Path("out", f"{stem}.{format}").resolve() for stem in stems for format in ("txt", "srt")]
    assert len({str(path).lower() for path in outputs}) == 2 * len(inputs)
    assert all(path.is_relative_to(Path("out").resolve()) for path in outputs)
    assert not set(outputs) & {path.resolve() for path in inputs}


def test_urls_are_joined_and_shown_without_secrets():
    assert str(Remote("sftp://me:secret@host/a?key=1") / "b.wav") == "sftp://me@host/a/b.wav"
    assert (Remote("zip://a/m.csv::s3://bucket/x.zip") / ".." / "b.wav").address == "zip://a/b.wav::s3://bucket/x.zip"


def test_the_report_is_text_in_a_spreadsheet():
    report = failure_report([Failure(" =cmd().wav", '@no, "never"\n\x1b'), Failure("\udcff.wav", "é")])
    rows = list(csv.reader(io.StringIO(report.decode("utf-8-sig"))))
    assert rows == [["file", "problem"], ["'=cmd().wav", '\'@no, "never"'], ["\\udcff.wav", "é"]]
