"""What a folder's numbers must satisfy. Kernels index memory with them, and check nothing.

Each check raises ValueError or TypeError.
"""

import re
from collections.abc import Iterable

from whisperjet.checkpoint.model import Checkpoint
from whisperjet.checkpoint.vocabulary import BYTE_ALPHABET, N_TIMESTAMPS, Vocabulary
from whisperjet.dims import HEAD_SIZE, N_AUDIO_CTX, Dims

_SPELLING = re.compile(f"[{re.escape(BYTE_ALPHABET)}]*")
_MOST_LAYERS = 1024
_SHORTEST_CONTEXT = 16
"""Tokens: half of it must hold the start sequence."""


def check_dims(dims: Dims) -> None:
    _require(_within(vars(dims).values(), 1, 2**31), "dims")
    _require(max(dims.n_encoder_layers, dims.n_decoder_layers) <= _MOST_LAYERS, "the number of layers")
    _require(dims.width % HEAD_SIZE == 0, "width")
    _require(dims.n_text_ctx >= _SHORTEST_CONTEXT, "n_text_ctx")


def check_contents(checkpoint: Checkpoint) -> None:
    """That the vocabulary and settings fit the dims."""
    dims, settings, vocabulary = checkpoint.dims, checkpoint.settings, checkpoint.vocabulary
    _check_vocabulary(vocabulary, dims.n_vocab)
    _require(isinstance(checkpoint.name, str), "name")
    for name in ("timestamps", "translates"):
        _require(isinstance(getattr(settings, name), bool), name)
    _require(_within(settings.suppress_tokens, 0, dims.n_vocab), "suppress_tokens")
    _require(settings.language in (None, *(vocabulary.languages or ["en"])), "language")
    pairs = settings.alignment_heads
    _require(0 < len(pairs) == len(set(pairs)), "alignment_heads")
    layers, heads = zip(*pairs, strict=True)
    _require(_within(layers, 0, dims.n_decoder_layers) and _within(heads, 0, dims.n_head), "alignment_heads")
    if (folding := settings.folding) is not None:
        _require(
            _within(folding.pinned, 0, N_AUDIO_CTX) and _within([folding.runs, folding.cluster], 1, N_AUDIO_CTX),
            "folding",
        )


def _check_vocabulary(vocabulary: Vocabulary, n_vocab: int) -> None:
    controls, pieces = list(vocabulary.controls.values()), vocabulary.pieces
    _require(_within(controls, 0, n_vocab) and len(set(controls)) == len(controls), "a control token's id")
    _require(vocabulary.eot < vocabulary.timestamp_begin <= n_vocab - N_TIMESTAMPS, "the first timestamp's id")
    languages = vocabulary.languages.values()
    _require(_within(languages, 0, n_vocab) and set(languages) <= set(controls), "a language's id")
    _require(_within(vocabulary.whole_words, 0, len(pieces)), "whole_words")
    _require(len(pieces) <= n_vocab and bool(_SPELLING.fullmatch("".join(pieces))), "pieces")


def _within(numbers: Iterable[object], start: int, stop: int) -> bool:
    return all(type(number) is int and start <= number < stop for number in numbers)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} has an impossible value")
