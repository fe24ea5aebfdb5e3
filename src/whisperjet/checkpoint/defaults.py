"""A source's settings: those in its generation config, and Whisper's own for the rest."""

from collections.abc import Mapping
from typing import Any

from whisperjet.checkpoint.model import Settings
from whisperjet.checkpoint.official import default_alignment_heads, find_relative
from whisperjet.checkpoint.vocabulary import Vocabulary
from whisperjet.dims import Dims

# Whisper suppresses these where they are one token, alone or after a space: they open speaker tags and annotations.
_SYMBOLS = """" # ( ) * + / : ; < = > @ [ \\ ] ^ _ ` { | } ~ 「 」 『 』
<< >> <<< >>> -- --- -( -[ (' (" (( )) ((( ))) [[ ]] {{ }} ♪♪ ♪♪♪"""
_MUSIC = "♩♪♫♬♭♮♯"


def read_settings(dims: Dims, vocabulary: Vocabulary, generation: Mapping[str, Any], official: str | None) -> Settings:
    relative = official or find_relative(dims, vocabulary.multilingual)
    suppressed = sorted({token for token in generation.get("suppress_tokens") or () if 0 <= token < dims.n_vocab})
    return Settings(
        alignment_heads=_alignment_heads(dims, generation) or default_alignment_heads(dims, relative),
        suppress_tokens=tuple(suppressed) or default_suppress_tokens(vocabulary),
        language=_language(vocabulary, generation),
        translates=translates(dims, vocabulary),
        official=official,
        relative=relative,
    )


def translates(dims: Dims, vocabulary: Vocabulary) -> bool:
    """Turbo and Distil-Whisper, whose decoders were cut down, were then trained on transcription alone."""
    return vocabulary.multilingual and dims.n_decoder_layers >= dims.n_encoder_layers


def default_suppress_tokens(v: Vocabulary) -> tuple[int, ...]:
    """What openai-whisper suppresses for `suppress_tokens="-1"`."""
    spaces = ("", " ")
    symbols = (v.encode(space + symbol) for symbol in _SYMBOLS.split() for space in spaces)
    openings = [" -", " '", *(space + note for note in _MUSIC for space in spaces)]
    tokens = {tokens[0] for tokens in symbols if len(tokens) == 1} | {v.encode(text)[0] for text in openings}
    return tuple(sorted(tokens | {v.sot, v.translate, v.transcribe, v.start_of_lm, v.start_of_prev, v.no_speech}))


def _alignment_heads(dims: Dims, generation: Mapping[str, Any]) -> tuple[tuple[int, int], ...]:
    """A distilled model may carry its teacher's list, in which even the layers that it has mean other layers."""
    heads = tuple(dict.fromkeys((layer, head) for layer, head in generation.get("alignment_heads") or ()))
    fits = all(0 <= layer < dims.n_decoder_layers and 0 <= head < dims.n_head for layer, head in heads)
    return heads if fits else ()


def _language(vocabulary: Vocabulary, generation: Mapping[str, Any]) -> str | None:
    if not vocabulary.multilingual:
        return None
    if isinstance(language := generation.get("language"), str):
        return vocabulary.language_code(language)
    if generation.get("_from_model_config"):  # The official config.json files force English, which nobody chose.
        return None
    forced = dict(generation.get("forced_decoder_ids") or ()).get(1)
    return next((code for code, token in vocabulary.languages.items() if token == forced), None)
