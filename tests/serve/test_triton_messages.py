from contextlib import suppress

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import ModelInferRequest

from whisperjet.errors import AudioError, OptionError
from whisperjet.serve.triton.mapping import read_rows
from whisperjet.serve.triton.messages import read_tensors

WAV = ("WAV", "FP32", [1, 2], bytes(8))


def request_of(*tensors):
    request = ModelInferRequest()
    for name, datatype, shape, raw in tensors:
        request.inputs.add(name=name, datatype=datatype, shape=shape)
        request.raw_input_contents.append(raw)
    return request


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "WAV is missing"),
        ([WAV, WAV], "twice"),
        ([WAV, ("DECODER_INPUT_IDS", "INT32", [1, 1], bytes(4))], "no input 'DECODER_INPUT_IDS'"),
        ([("WAV", "FP32", [2], bytes(8))], r"must be \[batch, samples\]"),
        ([("WAV", "FP32", [-1, -2], bytes(8))], r"must be \[batch, samples\]"),
        ([("WAV", "FP32", [65, 1], bytes(260))], "batch of 1 to 64"),
        ([("WAV", "FP32", [1, 2**62], bytes(8))], "that its shape says"),
        ([("WAV", "FP32", [1, 2], bytes(7))], "that its shape says"),
        ([WAV, ("WAV_LENS", "INT32", [2, 1], bytes(8))], "to match WAV"),
        ([WAV, ("WAV_LENS", "INT32", [1, 1], bytes(4))], "from 1 to the 2 samples"),
        ([WAV, ("TEXT_PREFIX", "BYTES", [1, 1], b"\x09\0\0\0cut")], "that its shape says"),
        ([WAV, ("TEXT_PREFIX", "BYTES", [1, 1], bytes(4000))], "that its shape says"),
        ([WAV, ("TEXT_PREFIX", "BYTES", [1, 1], b"\0\x40\0\0" + bytes(0x4000))], "the limit is"),
    ],
)
def test_a_malformed_request_names_its_fault(tensors, message):
    with pytest.raises(OptionError, match=message):
        read_rows(read_tensors(request_of(*tensors)))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_corrupted_request_is_read_or_refused(changes):
    tensors = WAV, ("WAV_LENS", "INT32", [1, 1], b"\2\0\0\0"), ("TEXT_PREFIX", "BYTES", [1, 1], b"\2\0\0\0hi")
    encoded = bytearray(request_of(*tensors).SerializeToString())
    for place, value in changes:
        encoded[place % len(encoded)] = value
    with suppress(DecodeError, OptionError, AudioError):
        assert all(
            np.isfinite(row.samples).all() for row in read_rows(read_tensors(ModelInferRequest.FromString(encoded)))
        )


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0.0, 0.5, -1e-30]), max_size=20), st.integers(0, 20))
def test_padding_never_changes_the_samples(values, padding):
    clip = np.array([*values, 0.25], np.float32)
    wav = np.pad(clip, (0, padding))[None]
    for lengths in ({}, {"WAV_LENS": np.array([[len(clip)]])}, {"WAV_LENS": np.array([[wav.size]])}):
        assert read_rows({"WAV": wav} | lengths)[0].samples.tolist() == clip.tolist()
