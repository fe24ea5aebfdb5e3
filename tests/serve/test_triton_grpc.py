import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from triton_clients import ENGLISH, OUTPUTS, alone, ask, inputs, stream, tensors, texts
from tritonclient.grpc import service_pb2, service_pb2_grpc

from whisperjet import Options
from whisperjet.audio.decode import read_audio
from whisperjet.errors import OptionError
from whisperjet.serve.limits import Limits
from whisperjet.serve.service import Service
from whisperjet.serve.triton.grpc import start

KEY = {"authorization": "Bearer sesame"}
NAMES = ["whisper", "infer_bls", "whisper_bls"]


@pytest.fixture(scope="module")
def served(start_server):
    return start_server("--max-upload", "40", "--max-duration", "600", "--max-requests", "8", key="sesame", grpc=True)


@pytest.fixture(scope="module")
def address(served):
    return f"127.0.0.1:{served.grpc_port}"


@pytest.fixture(scope="module")
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


@pytest.fixture(scope="module")
def clips(spoken):
    return [read_audio(path) for path in spoken]


@pytest.fixture(scope="module")
def expected(clips, loaded):
    return [alone(loaded(), clip) for clip in clips]


def lasting(clips, seconds):
    return np.resize(np.concatenate(clips), seconds * 16000)


def with_aio(address, work):
    async def run():
        async with tritonclient.grpc.aio.InferenceServerClient(address) as client:
            return await work(client)

    return asyncio.run(run())


def refused(code, message=""):
    return pytest.raises(triton.InferenceServerException, match=f"{code}.*{message}")


@asynccontextmanager
async def in_process(service):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = await start(service, "127.0.0.1", port)
    try:
        async with tritonclient.grpc.aio.InferenceServerClient(f"127.0.0.1:{port}") as client:
            yield client, port
    finally:
        await server.stop(None)


@pytest.mark.parametrize(
    ("name", "form"), [("whisper_bls", {}), ("infer_bls", {"pad_to": 30}), ("whisper", {"lengths": False})]
)
def test_each_client_gets_the_text_of_its_unpadded_clip(client, clips, expected, name, form):
    result = client.infer(name, inputs(tensors(clips[0], **form)), request_id="7", outputs=OUTPUTS, headers=KEY)
    assert texts(result) == expected[:1]
    assert (result.get_response().id, result.get_response().model_name) == ("7", name)


def test_rows_have_their_own_lengths_and_prefixes(client, clips, expected, loaded):
    german = ENGLISH.replace("en|", "de|")
    arrays = tensors(clips[0], clips[0], clips[1], np.zeros(100, np.float32))
    arrays["WAV"][0, len(clips[0]) :] = 0.5
    arrays["TEXT_PREFIX"][1:3, 0] = german, ""
    wanted = [expected[0], alone(loaded(), clips[0], german), alone(loaded(), clips[1], None), ""]
    assert ask(client, arrays, headers=KEY) == wanted


def test_concurrent_clients_get_what_each_would_alone_and_then_statistics(address, served, clips, expected):
    async def work(client):
        with refused("INVALID_ARGUMENT"):
            await client.infer("whisper", [], headers=KEY)
        calls = [client.infer("infer_bls", inputs(tensors(clip)), outputs=OUTPUTS, headers=KEY) for clip in clips]
        return await asyncio.gather(*calls), await client.get_inference_statistics("", as_json=True, headers=KEY)

    results, statistics = with_aio(address, work)
    assert [texts(result)[0] for result in results] == expected
    used = {model["name"]: model for model in statistics["model_stats"] if "last_inference" in model}
    assert int(used["infer_bls"]["inference_count"]) >= len(clips)
    stages = ["compute_input", "compute_infer", "compute_output"]
    for model in used.values():
        assert all(int(model["inference_stats"][stage]["ns"]) for stage in ["queue", *stages])
        for batch in model["batch_stats"]:
            assert int(batch["batch_size"]) and all(int(batch[stage]["ns"]) for stage in stages)
            assert len({batch[stage]["count"] for stage in stages}) == 1
    assert not any(text in served.log() for text in expected)


def test_a_stream_gives_cumulative_text_and_outlives_an_error(address, clips, expected, loaded):
    long, bad = lasting(clips, 36), tensors(clips[0], prefix="hello")
    replies = with_aio(address, lambda client: stream(client, tensors(long), bad, tensors(clips[0]), headers=KEY))
    *growing, (_, error), (short, _) = replies
    said = [texts(result)[0] for result, _ in growing]
    assert said[-1] == alone(loaded(), long) != said[0]
    assert all(said[-1].startswith(text) for text in said)
    finals = [result.get_response().parameters["triton_final_response"].bool_param for result, _ in growing]
    assert finals == [False] * (len(said) - 1) + [True]
    assert "INVALID_ARGUMENT: prefix must have the form" in str(error)
    assert (short.get_response().id, texts(short)) == ("2", expected[:1])


def test_typed_contents_and_a_message_that_is_not_protobuf(address, clips, expected):
    request = service_pb2.ModelInferRequest(model_name="whisper")
    request.inputs.add(name="WAV", datatype="FP32", shape=[1, len(clips[0])], contents={"fp32_contents": clips[0]})
    request.inputs.add(name="WAV_LENS", datatype="INT32", shape=[1, 1], contents={"int_contents": [len(clips[0])]})
    request.inputs.add(name="TEXT_PREFIX", datatype="BYTES", shape=[1, 1]).contents.bytes_contents.append(
        ENGLISH.encode()
    )
    with grpc.insecure_channel(address) as channel:
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff", metadata=list(KEY.items()))
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, metadata=list(KEY.items()))
    assert texts(triton.InferResult(reply)) == expected[:1]


def test_health_metadata_and_config(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata(headers=KEY).name == "whisperjet"
    assert [model.name for model in client.get_model_repository_index(headers=KEY).models] == NAMES
    assert client.is_model_ready("whisper", "1", headers=KEY) and not client.is_model_ready("base", headers=KEY)
    metadata = client.get_model_metadata("infer_bls", headers=KEY)
    assert [(tensor.name, tensor.datatype, tensor.shape) for tensor in (*metadata.inputs, *metadata.outputs)] == [
        ("WAV", "FP32", [-1, -1]),
        ("WAV_LENS", "INT32", [-1, 1]),
        ("TEXT_PREFIX", "BYTES", [-1, 1]),
        ("TRANSCRIPTS", "BYTES", [-1, 1]),
    ]
    config = client.get_model_config("whisper_bls", as_json=True, headers=KEY)["config"]
    assert config["input"][2] == {"name": "TEXT_PREFIX", "data_type": "TYPE_STRING", "dims": ["1"], "optional": True}
    for call in (client.get_model_metadata, client.get_model_config, client.get_inference_statistics):
        with refused("NOT_FOUND"):
            call("base", headers=KEY)
    with refused("NOT_FOUND"):
        client.infer("whisper", [], model_version="2", headers=KEY)
    with refused("UNIMPLEMENTED"):
        client.load_model("base", headers=KEY)


@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer wrong")]])
def test_every_method_but_health_needs_the_key(address, metadata):
    service, let_in = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"], []
    with grpc.insecure_channel(address) as channel:
        for method in service.methods:
            try:
                channel.unary_unary(f"/{service.full_name}/{method.name}")(b"", metadata=metadata)
                let_in.append(method.name)
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAUTHENTICATED
    assert let_in == ["ServerLive", "ServerReady"]


def test_bad_requests_are_refused_and_harm_no_other(address, clips, expected):
    good = tensors(clips[0])
    bad = [
        good | {"WAV": good["WAV"].astype(np.float64)},
        good | {"WAV": good["WAV"] * np.nan},
        good | {"WAV_LENS": np.array([[10**6]], np.int32)},
        good | {"TEXT_PREFIX": np.array([[b"\xff"]], object)},
        tensors(clips[0], clips[0]) | {"TEXT_PREFIX": np.array([[ENGLISH], ["<|xx|>"]], object)},
    ]

    async def work(client):
        calls = [client.infer("whisper", inputs(arrays), headers=KEY) for arrays in (good, *bad)]
        return await asyncio.gather(*calls, return_exceptions=True)

    result, *errors = with_aio(address, work)
    assert texts(result) == expected[:1]
    assert [error.status() for error in errors] == ["StatusCode.INVALID_ARGUMENT"] * len(bad)


def test_limits(client, served):
    second = np.full(16000, 0.01, np.float32)
    with refused("RESOURCE_EXHAUSTED", "larger than max"):
        ask(client, tensors(np.tile(second, 700)), headers=KEY)
    with refused("RESOURCE_EXHAUSTED", "600 s"):
        ask(client, tensors(np.tile(second, 601)), headers=KEY)
    with refused("RESOURCE_EXHAUSTED", "8 requests"):
        ask(client, tensors(*[second] * 9), headers=KEY)
    served.wait_for(lambda: served.metric("requests_active") == 0)


def test_a_cancelled_call_frees_its_place(client, served, clips):
    before, heard = served.metric("requests_total", outcome="cancelled"), served.metric("audio_seconds_total")
    call = client.async_infer("whisper", inputs(tensors(lasting(clips, 500))), lambda result, error: None, headers=KEY)
    served.wait_for(lambda: served.metric("batch_windows") > 0)
    call.cancel()
    served.wait_for(lambda: served.metric("requests_total", outcome="cancelled") == before + 1)
    assert (served.metric("requests_active"), served.metric("audio_seconds_total")) == (0, heard)


def test_a_prefix_replaces_the_servers_language_and_a_taken_port_is_an_error(loaded, clips, expected):
    async def run():
        service = Service(loaded(), "tiny", defaults=Options(language="de"))
        async with in_process(service) as (client, port):
            with pytest.raises(OptionError, match="in use"):
                await start(service, "127.0.0.1", port)
            return texts(await client.infer("whisper", inputs(tensors(clips[0]))))

    assert asyncio.run(run()) == expected[:1]


def test_a_stalled_client_loses_its_place_and_shutdown_ends_idle_streams(loaded):
    async def run():
        service = Service(loaded(), "tiny", Limits(client_timeout=0.05))
        async with in_process(service) as (client, port), grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            idle, stalled = (
                channel.stream_stream(f"/inference.GRPCInferenceService/{name}")()
                for name in ("ModelStreamInfer", "ModelInfer")
            )
            stalled_code = await stalled.code()
            await service.drain()
            return stalled_code, await idle.code(), await client.is_server_ready()

    assert asyncio.run(run()) == (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE, False)


def test_open_streams_are_limited(loaded):
    async def run():
        service = Service(loaded(), "tiny", Limits(max_requests=1))
        async with in_process(service) as (_, port), grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            open_stream = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer
            await (first := open_stream()).write(service_pb2.ModelInferRequest())
            await first.read()
            second = await asyncio.wait_for(open_stream().code(), 30)
            await first.done_writing()
            return await first.code(), second, await open_stream(iter([])).code()

    assert asyncio.run(run()) == (grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.OK)


def test_the_mapping_needs_no_server_packages():
    code = "import sys, whisperjet.serve.triton.mapping; print({'fastapi', 'grpc', 'tritonclient'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
