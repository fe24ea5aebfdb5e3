"""Measures official models' folding on real speech, and stores it in the package.

python scripts/calibrate.py LIBRISPEECH/test-other tiny
python scripts/calibrate.py LIBRISPEECH/test-other tiny.en base --cluster 6 --pinned 24
python scripts/calibrate.py LIBRISPEECH/test-other small --cluster 4 --pinned 24
python scripts/calibrate.py LIBRISPEECH/test-clean turbo --clips 10 --least 56
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from whisperjet import calibration
from whisperjet.audio.decode import read_audio
from whisperjet.audio.files import find_recordings
from whisperjet.audio.sample import SAMPLE_TEXT, sample_audio
from whisperjet.backends.choose import choose, make_runner
from whisperjet.checkpoint import open_source
from whisperjet.conversion import CLIP_SAMPLES
from whisperjet.model import Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--clips", type=int, default=36)
    parser.add_argument("--least", type=int, default=0, help="the fewest runs to try")
    parser.add_argument("--cluster", type=int, default=calibration.CAUTIOUS.cluster, help="neighbours in each run")
    parser.add_argument("--pinned", type=int, default=calibration.N_PINNED)
    args = parser.parse_args()
    clips = [clip for clip in map(read_audio, find_recordings(args.speech)) if len(clip) <= CLIP_SAMPLES]
    clips = [clips[index * len(clips) // args.clips] for index in range(args.clips)]
    for name in args.models:
        source = open_source(name)
        with Model(source, make_runner(source, choose(precision="float32"))) as model:
            if (heard := calibration.listen(model, sample_audio(), "en").result.text) != SAMPLE_TEXT:
                raise SystemExit(f"conversion expects a measured model to give the sample's text, not {heard!r}")
            references = [calibration.listen(model, clip, "en") for clip in clips]
            found, kl = calibration.calibrate(model, references, args.cluster, args.least, args.pinned)
        print(f"{name}: {found and found.runs} runs, KL {kl:.4f} a token", flush=True)
        stored = json.loads(calibration.MEASURED.read_text()) | {source.settings.official: found and asdict(found)}
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(stored.items()))
        calibration.MEASURED.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
