import re
import shutil
from pathlib import Path

import av
import pytest

from whisperjet.evaluate.scoring import score

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def said(spoken, tmp_path, monkeypatch):
    """The text of talk.mp3, talk.wav and talk.pcm, which are in the working folder."""
    path = next(path for path in spoken if path.suffix == ".mp3")
    monkeypatch.chdir(tmp_path)
    shutil.copy(path, "talk.mp3")
    for name, format in (("talk.wav", "wav"), ("talk.pcm", "s16le")):
        with av.open(path) as source, av.open(name, "w", format) as target:
            stream = target.add_stream("pcm_s16le", 24_000, layout="mono")
            for frame in (*source.decode(audio=0), None):
                target.mux(stream.encode(frame))
    return spoken[path]


@pytest.mark.parametrize(("page", "count"), [("serve.md", 1), ("live.md", 2), ("triton.md", 1)])
def test_the_python_examples_run(server, said, capsys, page, count):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    assert len(examples) == count
    ports = {":8000": f":{server.port}", ":8001": f":{server.grpc_port}"}
    for example in examples:
        exec(re.sub(r":800[01]", lambda port: ports[port[0]], example).replace('"base"', '"tiny"'), {})
        assert score(said, capsys.readouterr().out).errors <= 2
