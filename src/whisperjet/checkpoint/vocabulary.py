"""Tokens: their ids, their bytes, and text to tokens."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from whisperjet.checkpoint.languages import find_language
from whisperjet.dims import N_AUDIO_CTX, POSITION_SECONDS
from whisperjet.errors import ModelError, OptionError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

N_TIMESTAMPS = N_AUDIO_CTX + 1
VOCABULARY_FILES = ("vocabulary.json", "merges.txt")


def _byte_alphabet() -> str:
    """GPT-2's spelling of each byte: itself if it is visible in Latin-1, or else the next character from U+0100."""
    spare = iter(range(256, 512))
    return "".join(chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(spare)) for b in range(256))


BYTE_ALPHABET = _byte_alphabet()
_TO_LATIN1 = {ord(letter): byte for byte, letter in enumerate(BYTE_ALPHABET)}


def spell(text: str) -> str:
    """Text as a piece in the byte alphabet."""
    return "".join(BYTE_ALPHABET[byte] for byte in text.encode())


class Vocabulary:
    def __init__(
        self,
        pieces: Sequence[str],
        merges: str,
        controls: Mapping[str, int],
        languages: Mapping[str, int],
        whole_words: Sequence[int] = (),
    ) -> None:
        """
        pieces: each id's bytes in the byte alphabet; "" for every id that isn't text.
        merges: the BPE merges, a pair to a line.
        controls: every control token as it is written, such as "<|en|>", except the timestamps.
        languages: code to id; empty for an English-only model.
        whole_words: text tokens that a fine-tune added, which are matched before BPE.
        """
        self.pieces, self.merges, self.whole_words = pieces, merges, whole_words
        self.controls, self.languages = dict(controls), dict(languages)
        self.multilingual = bool(languages)
        self.eot = controls["<|endoftext|>"]
        self.sot = controls["<|startoftranscript|>"]
        self.translate = controls["<|translate|>"]
        self.transcribe = controls["<|transcribe|>"]
        self.start_of_lm = controls["<|startoflm|>"]
        self.start_of_prev = controls["<|startofprev|>"]
        self.no_speech = controls["<|nospeech|>"]
        self.no_timestamps = controls["<|notimestamps|>"]
        self.timestamp_begin = self.no_timestamps + 1
        self.blank = pieces.index(spell(" "))
        end = self.timestamp_begin + N_TIMESTAMPS
        text = [token for token in range(end, len(pieces)) if pieces[token]]
        self.added = range(text[0], text[-1] + 1) if text else range(end, end)
        """The text tokens after the last timestamp."""

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        tokens, merges = ((folder / name).read_text("utf-8") for name in VOCABULARY_FILES)
        return cls(merges=merges, **json.loads(tokens))

    def save(self, folder: Path) -> None:
        fields = {name: getattr(self, name) for name in ("controls", "languages", "whole_words", "pieces")}
        for name, text in zip(VOCABULARY_FILES, (json.dumps(fields, ensure_ascii=False), self.merges), strict=True):
            (folder / name).write_text(text, "utf-8")

    def language_code(self, text: str) -> str:
        return find_language(text, self.languages or ["en"])

    def token_bytes(self, token: int) -> bytes:
        return self._bytes((token,))

    def decode(self, tokens: Iterable[int]) -> str:
        return self._bytes(tokens).decode(errors="replace")

    def encode(self, text: str) -> list[int]:
        """Text tokens only: "<|en|>" is spelled out like any other text."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise OptionError(f"{text[:40]!r} is not valid Unicode text") from None
        tokens = []
        for part in self._whole_word_pattern.split(text):
            whole = self._whole_word_ids.get(part)
            tokens += self._bpe.encode(part).ids if whole is None else [whole]
        return tokens

    def parse_special(self, text: str) -> list[int]:
        """Like `encode`, but control tokens and timestamps are read as such."""
        tokens = []
        for index, part in enumerate(re.split(r"(<\|[^<>|]*\|>)", text)):
            tokens += [self._special(part)] if index % 2 else self.encode(part)
        return tokens

    def _special(self, token: str) -> int:
        if token == "<|nocaptions|>":
            return self.no_speech
        if (known := self.controls.get(token, self._whole_word_ids.get(token))) is not None:
            return known
        if re.fullmatch(r"<\|\d\d?\.\d[02468]\|>", token):
            step = round(float(token[2:-2]) / POSITION_SECONDS)
            if step < N_TIMESTAMPS:
                return self.timestamp_begin + step
        raise OptionError(f"this model has no special token {token[:40]!r}")

    def _bytes(self, tokens: Iterable[int]) -> bytes:
        pieces, size = self.pieces, len(self.pieces)
        return "".join([pieces[token] for token in tokens if 0 <= token < size]).translate(_TO_LATIN1).encode("latin-1")

    @cached_property
    def _whole_word_ids(self) -> dict[str, int]:
        return {self.decode([token]): token for token in self.whole_words}

    @cached_property
    def _whole_word_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._whole_word_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _bpe(self) -> "Tokenizer":
        from tokenizers import Tokenizer, models, pre_tokenizers

        whole = set(self.whole_words)
        ids = {piece: token for token, piece in enumerate(self.pieces) if piece and token not in whole}
        pairs = (line.partition(" ") for line in self.merges.splitlines())
        merges = [(left, right) for left, _, right in pairs]
        if not all(left in ids and right in ids and left + right in ids for left, right in merges):
            raise ModelError("the model's merges don't fit its vocabulary: copy or convert the model again")
        tokenizer = Tokenizer(models.BPE(ids, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return tokenizer
