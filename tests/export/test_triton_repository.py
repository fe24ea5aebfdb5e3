import asyncio
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from google.protobuf import text_format
from triton_clients import alone, ask, inputs, stream, tensors, texts
from tritonclient.grpc.model_config_pb2 import ModelConfig

import whisperjet
from whisperjet.audio.decode import read_audio
from whisperjet.checkpoint import open_folder
from whisperjet.errors import ModelError

NAMES = ["infer_bls", "whisper", "whisper_bls"]
WHEELS = Path(sys.prefix, "triton")
"""The server, and the NumPy 1 that it needs, apart from this environment's own packages."""


def test_the_repository_has_valid_configs_and_one_copy_of_the_weights(exported, small_source):
    folder = exported(small_source, "triton")
    configs = [text_format.Parse(path.read_text(), ModelConfig()) for path in sorted(folder.glob("*/config.pbtxt"))]
    assert [config.name for config in configs] == NAMES
    for config in configs:
        assert {tensor.name: tensor.optional for tensor in config.input} == {
            "WAV": False,
            "WAV_LENS": True,
            "TEXT_PREFIX": True,
        }
    [weights] = folder.rglob("*.safetensors")
    assert open_folder(weights.parent).precision == "int8"


def test_a_repository_is_replaced_only_if_nothing_was_added(exported, small_source, tmp_path):
    folder = shutil.copytree(exported(small_source, "triton"), tmp_path / "models")
    (folder / "whisper/1/__pycache__").mkdir()
    (folder / "whisper/1/__pycache__/model.cpython-311.pyc").touch()
    whisperjet.export_model(small_source, folder, to="triton")
    added = shutil.copytree(folder / "whisper/1", folder / "whisper/2")
    with pytest.raises(ModelError, match="holds other files"):
        whisperjet.export_model(small_source, folder, to="triton")
    assert (added / "model.py").exists()


@pytest.fixture(scope="module")
def command(exported, tmp_path_factory):
    """Runs Triton Inference Server itself, on tiny's repository. It lacks only a port."""
    home, work = WHEELS / "pytriton/tritonserver", tmp_path_factory.mktemp("triton")
    if not home.exists():
        pytest.skip(f"needs pip install --no-deps --target {WHEELS} nvidia-pytriton==0.7.0 numpy==1.26.4")
    repository = shutil.copytree(exported("tiny", "triton"), work / "models")
    with (repository / "whisper/config.pbtxt").open("a") as config:
        config.write('parameters { key: "device" value { string_value: "cpu" } }\n')
        config.write('parameters { key: "batch_size" value { string_value: "8" } }\n')
    # The wheel has a stub for each version of Python, and the server looks for one beside the back end.
    (work / "backends/python").mkdir(parents=True)
    for part in (*home.glob("backends/python/*"), *home.glob(f"*_stubs/{sysconfig.get_python_version()}/*")):
        (work / "backends/python" / part.name).symlink_to(part)
    folders = [f"--model-repository={repository}", f"--backend-directory={work / 'backends'}"]
    loopback = ["--grpc-address=127.0.0.1", "--allow-http=false", "--allow-metrics=false"]
    return [home / "bin/tritonserver", *folders, *loopback]


def environment(folder, *first):
    """The stub embeds the first Python on PATH and ignores PYTHONPATH, so it gets a venv that points at this one."""
    venv.create(folder, symlinks=True)
    packages = [*first, Path(whisperjet.__file__).parents[1], sysconfig.get_path("purelib")]
    next(folder.glob("lib/*/site-packages")).joinpath("outer.pth").write_text("\n".join(map(str, packages)))
    libraries = f"{sysconfig.get_config_var('LIBDIR')}:{WHEELS / 'nvidia_pytriton.libs'}"
    return os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "LD_LIBRARY_PATH": libraries}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def address(command, tmp_path_factory):
    port, variables = free_port(), environment(tmp_path_factory.mktemp("venv"), WHEELS)
    with subprocess.Popen([*command, f"--grpc-port={port}"], env=variables) as server:
        try:
            wait_until_ready(server, f"127.0.0.1:{port}")
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()
    assert server.returncode == 0


def wait_until_ready(server, address):
    for _ in range(600):
        assert server.poll() is None, "the server stopped"
        with suppress(triton.InferenceServerException), triton.InferenceServerClient(address) as client:
            if client.is_server_ready():
                return
        time.sleep(0.2)
    pytest.fail("the server never became ready")


@pytest.fixture(scope="module")
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


@pytest.fixture(scope="module")
def clips(spoken):
    return [read_audio(path) for path in spoken]


@pytest.mark.slow
class TestInTheRealServer:
    @pytest.mark.parametrize("name", NAMES)
    def test_every_name_transcribes(self, client, clips, loaded, name):
        expected = [alone(loaded(), clips[0])]
        assert ask(client, tensors(clips[0]), name) == expected
        assert ask(client, tensors(clips[0], lengths=False, pad_to=30), name) == expected
        assert ask(client, tensors(clips[0], prefix=None), name) == [alone(loaded(), clips[0], None)]

    def test_batches_and_concurrent_requests_give_the_same_text(self, client, clips, loaded):
        expected = [alone(loaded(), clip) for clip in clips]
        assert ask(client, tensors(*clips, np.zeros(8000, np.float32))) == [*expected, ""]
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda clip: ask(client, tensors(clip))[0], clips * 2)) == expected * 2

    def test_a_stream_ends_with_the_text(self, address, clips, loaded):
        async def run():
            async with tritonclient.grpc.aio.InferenceServerClient(address) as client:
                return await stream(client, tensors(clips[0]))

        result, error = asyncio.run(run())[-1]
        assert (error, texts(result)) == (None, [alone(loaded(), clips[0])])

    def test_short_requests_overtake_a_long_one_which_can_be_cancelled(self, client, clips, loaded):
        ended = []
        long = inputs(tensors(np.tile(np.concatenate(clips), 40)))
        call = client.async_infer("whisper", long, lambda result, error: ended.append(error))
        for clip in clips[:2]:
            assert (ask(client, tensors(clip)), ended) == ([alone(loaded(), clip)], [])
        call.cancel()
        assert ask(client, tensors(clips[1])) == [alone(loaded(), clips[1])]

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"WAV": np.full((1, 160000), np.nan, np.float32)}, "NaN"),
            ({"WAV_LENS": np.array([[-1]], np.int32)}, "WAV_LENS"),
            ({"TEXT_PREFIX": np.array([[b"\xff"]], object)}, "UTF-8"),
            ({"TEXT_PREFIX": np.array([["hello"]], object)}, "prefix must have the form"),
        ],
    )
    def test_bad_requests_are_refused(self, client, clips, change, message):
        with pytest.raises(triton.InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
            ask(client, tensors(clips[0]) | change)

    def test_a_numpy_that_the_server_garbles_is_refused(self, command, tmp_path):
        arguments = [*command, f"--grpc-port={free_port()}"]
        run = subprocess.run(arguments, env=environment(tmp_path), capture_output=True, text=True, timeout=120)
        assert run.returncode != 0
        assert "pip install 'numpy<2'" in run.stderr
