import os
import subprocess
import sys


def test_voice_detection_starts_no_telemetry(tmp_path):
    """With telemetry on, ONNX Runtime leaves a session file and a device id in these folders."""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(tmp_path))
    program = "from whisperjet.audio import sample, windows; assert windows.speech_spans(sample.sample_audio())"
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []
