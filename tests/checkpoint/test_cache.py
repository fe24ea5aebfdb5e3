import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from whisperjet.checkpoint import cache_directory, cached_folder, convert_folder, is_converted, open_folder
from whisperjet.errors import ModelError

from .sources import flip_last_bit, write_adapter


class Finish:
    """Counts conversions."""

    def __init__(self):
        self.calls = 0

    def __call__(self, source, staged):
        assert (source.precision, open_folder(staged).dims) == ("float32", source.dims)
        self.calls += 1


@pytest.fixture
def finish():
    return Finish()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WHISPERJET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def interrupt(source, staged):
    raise KeyboardInterrupt


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_conversion_happens_once_for_each_precision(miniature, finish, cache):
    first = cached_folder(miniature, "int8", finish)
    assert first.is_relative_to(cache)
    assert cached_folder(str(miniature), "int8", finish) == cached_folder(first, "float32", finish) == first
    assert open_folder(cached_folder(miniature, "float16", finish)).precision == "float16"
    assert (finish.calls, is_converted(first)) == (2, True)


@pytest.mark.parametrize("changed", ["model.safetensors", "generation_config.json"])
@pytest.mark.parametrize("adapted", [False, True])
def test_retraining_is_noticed_and_replaces_the_old_conversion(miniature, finish, tmp_path, changed, adapted):
    write_adapter(tmp_path / "adapter", miniature)
    source = tmp_path / "adapter" if adapted else miniature
    old = cached_folder(source, "int8", finish)
    os.utime(miniature / changed, (1, 1))
    assert is_converted(cached_folder(source, "int8", finish))
    assert (finish.calls, old.exists()) == (2, False)


def test_a_cached_folder_that_lost_a_file_is_made_again(miniature, finish):
    (cached_folder(miniature, "int8", finish) / "weights.safetensors").unlink()
    assert open_folder(cached_folder(miniature, "int8", finish)).precision == "int8"


@pytest.mark.parametrize("name", ["whisperjet.json", "weights.safetensors", "vocabulary.json"])
def test_a_cached_folder_with_a_flipped_bit_is_made_again(miniature, finish, name):
    flip_last_bit(cached_folder(miniature, "int8", finish) / name)
    assert (open_folder(cached_folder(miniature, "int8", finish)).precision, finish.calls) == ("int8", 2)


def test_concurrent_first_runs_convert_once(miniature, finish):
    with ThreadPoolExecutor(3) as pool:
        folders = set(pool.map(lambda _: cached_folder(miniature, "int8", finish), range(3)))
    assert (len(folders), finish.calls) == (1, 1)


@pytest.mark.parametrize("call", ["cached_folder(sys.argv[1],", "convert_folder(sys.argv[1], sys.argv[2],"])
def test_what_a_killed_run_leaves_is_cleared(miniature, finish, tmp_path, call):
    code = f"import os, sys, whisperjet.checkpoint as c; c.{call} 'int8', lambda *_: os._exit(9))"
    assert python(code, miniature, tmp_path / "out").returncode == 9
    assert list(tmp_path.rglob(".whisperjet-staging-*"))
    assert not (tmp_path / "out").exists()
    cached_folder(miniature, "int8", finish)
    convert_folder(miniature, tmp_path / "out", "int8", finish)
    assert finish.calls == 2
    assert not list(tmp_path.rglob(".whisperjet-staging-*"))


def test_a_live_run_beside_another_is_left_alone(miniature, finish, tmp_path):
    convert_folder(
        miniature, tmp_path / "a", "int8", lambda *_: convert_folder(miniature, tmp_path / "b", "int8", finish)
    )
    assert open_folder(tmp_path / "a").dims == open_folder(tmp_path / "b").dims


def test_a_cached_model_needs_no_hub_and_no_heavy_library(loaded, monkeypatch):
    monkeypatch.undo()  # back to the cache that the whole run shares
    loaded()
    folder = cached_folder("tiny", "int8", None)
    code = """
import sys, whisperjet.checkpoint as c
folder = c.cached_folder("openai/whisper-tiny", "int8", None)
print(folder, c.open_folder(folder).vocabulary.decode([2425]))
print(*{"huggingface_hub", "torch", "tokenizers", "filelock"} & sys.modules.keys())
"""
    assert python(code).stdout.split() == [str(folder), "Hello"]


def test_the_cache_folder_can_be_set(tmp_path, cache, monkeypatch):
    assert (cache_directory(tmp_path), cache_directory()) == (tmp_path, cache)
    monkeypatch.delenv("WHISPERJET_CACHE")
    assert cache_directory().name == "whisperjet"


def test_an_unusable_cache_is_named(miniature, finish):
    with pytest.raises(ModelError, match="WHISPERJET_CACHE"):
        cached_folder(miniature, "int8", finish, cache_dir=miniature / "config.json")


@pytest.mark.parametrize("from_inside", [False, True])
def test_an_earlier_conversion_is_replaced_only_by_a_finished_one(
    miniature, finish, tmp_path, monkeypatch, from_inside
):
    output = convert_folder(miniature, tmp_path / "out", "int8", finish)
    if from_inside:
        monkeypatch.chdir(output)
        output = "."
    with pytest.raises(KeyboardInterrupt):
        convert_folder(miniature, output, "float16", interrupt)
    assert open_folder(output).precision == "int8"
    convert_folder(miniature, output, "float16", finish)
    assert open_folder(output).precision == "float16"
    assert not list(tmp_path.rglob(".*"))


def test_nothing_else_is_overwritten(miniature, finish, tmp_path):
    converted = convert_folder(miniature, tmp_path / "converted", "int8", finish)
    (converted / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(miniature)
    write_adapter(tmp_path / "adapter", miniature)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    outputs = {miniature: "source", tmp_path: "source", tmp_path / "link": "source", converted: "other files"}
    outputs |= {tmp_path / "adapter": "other files", converted / "notes.txt": "is a file"}
    for output, message in outputs.items():
        with pytest.raises(ModelError, match=message):
            convert_folder(miniature, output, "int8", finish)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_converted_folder_is_not_a_source(miniature, finish, tmp_path):
    with pytest.raises(ModelError, match="already converted"):
        convert_folder(cached_folder(miniature, "int8", finish), tmp_path / "out", "int4", finish)


def test_a_folder_named_like_a_size_is_pointed_out(miniature, tmp_path, monkeypatch, caplog):
    from whisperjet.checkpoint.location import locate

    miniature.rename(tmp_path / "small")
    monkeypatch.chdir(tmp_path)
    assert (locate("small").repo, locate("./small")) == ("openai/whisper-small", tmp_path / "small")
    assert "./small" in caplog.text
