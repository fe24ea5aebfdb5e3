"""The peers, each as a function from files to texts, and its description."""

import sys
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import accumulate, pairwise
from queue import SimpleQueue
from typing import Any

from entries import Entry, Transcriber


def faster_whisper(entry: Entry) -> tuple[Transcriber, str]:
    # CTranslate2's converters import these when they are installed, which would count against its memory.
    sys.modules.update(dict.fromkeys(("torch", "transformers")))  # type: ignore[arg-type]
    import numpy as np
    from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

    threads = entry.threads // entry.workers
    kind = "float32" if entry.setting == "float32" else "int8"
    model = WhisperModel(entry.model, "cpu", compute_type=kind, cpu_threads=threads, num_workers=entry.workers)
    options = {"language": entry.language, "beam_size": entry.beam_size, "word_timestamps": entry.word_timestamps}
    options |= {
        "without_timestamps": entry.setting.endswith("untimed"),
        "best_of": 1,
        "condition_on_previous_text": False,
    }

    def plain(file: str) -> str:
        return "".join(segment.text for segment in model.transcribe(file, **options)[0])

    def batch(audio: np.ndarray, **more: Any) -> Any:
        return BatchedInferencePipeline(model).transcribe(audio, batch_size=8, **options, **more)[0]

    def batched(files: list[str]) -> list[str]:
        recordings = [decode_audio(file) for file in files]
        if any(len(audio) > 30 * 16_000 for audio in recordings):
            return ["".join(segment.text for segment in batch(audio)) for audio in recordings]
        # The pipeline batches within one recording, so clips are handed to it as stretches of one.
        edges = [0.0, *accumulate(len(audio) / 16_000 for audio in recordings)]
        stretches = [{"start": start, "end": end} for start, end in pairwise(edges)]
        texts = [""] * len(files)
        for segment in batch(np.concatenate(recordings), clip_timestamps=stretches):
            texts[bisect_right(edges, segment.seek / 100 + 0.02) - 1] += segment.text
        return texts

    def transcribe(files: list[str]) -> list[str]:
        with ThreadPoolExecutor(entry.workers) as pool:
            if not entry.setting.startswith("batched"):
                return list(pool.map(plain, files))
            cuts = sorted({len(files) * worker // entry.workers for worker in range(entry.workers + 1)})
            shares = pool.map(batched, [files[start:end] for start, end in pairwise(cuts)])
            return [text for share in shares for text in share]

    return transcribe, f"faster-whisper {version('faster-whisper')}, CTranslate2 {version('ctranslate2')}"


def openvino(entry: Entry) -> tuple[Transcriber, str]:
    from openvino_genai import WhisperPipeline

    from whisperjet.audio.decode import read_audio

    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": entry.threads // entry.workers}
    options: dict[str, Any] = {"return_timestamps": True, "num_beams": entry.beam_size}
    if entry.language and not entry.model.endswith(".en"):
        options |= {"language": f"<|{entry.language}|>", "task": "transcribe"}
    if entry.workers > 1:
        settings["ENABLE_CPU_PINNING"] = False  # Or every pipeline takes the first core.
    if entry.setting.startswith("float-activations"):
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
    if entry.word_timestamps:
        settings["word_timestamps"] = options["word_timestamps"] = True
    idle: SimpleQueue[WhisperPipeline] = SimpleQueue()
    for _ in range(entry.workers):
        idle.put(WhisperPipeline(entry.model, "CPU", **settings))

    def one(file: str) -> str:
        pipeline = idle.get()
        try:
            return pipeline.generate(read_audio(file).tolist(), **options).texts[0]
        finally:
            idle.put(pipeline)

    def transcribe(files: list[str]) -> list[str]:
        with ThreadPoolExecutor(entry.workers) as pool:
            return list(pool.map(one, files))

    return transcribe, f"OpenVINO GenAI {version('openvino-genai')}"
