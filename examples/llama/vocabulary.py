"""Tokenizers, from a Hugging Face folder or from the vocabulary in a GGUF file."""

import dataclasses
import json
import pathlib
from typing import Any

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # GGUF's kinds of token.
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes a space as this.
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}


def _words(digits: int) -> list[dict[str, Any]]:
    """The splitting of Llama 3 and Qwen, which differ only in the most digits that a word may have."""
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
        rf"|\p{{N}}{{1,{digits}}}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTE_LEVEL | {"use_regex": False}]


# A GGUF file only names its way of splitting text into words.
_SPLITTERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTE_LEVEL],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL],
    "llama-bpe": _words(3),
    "qwen2": _words(1),
    "deepseek-r1-qwen": _words(1),
}


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    backend: Any
    prefix: tuple[int, ...] = ()

    def encode(self, text: str) -> list[int]:
        return [*self.prefix, *self.backend.encode(text).ids]

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens)


def from_folder(folder: pathlib.Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    return Tokenizer(_parse(path, path.read_text(encoding="utf-8-sig")))


def from_gguf(path: pathlib.Path, metadata: dict[str, Any]) -> Tokenizer:
    entries = {name.removeprefix("tokenizer.ggml."): value for name, value in metadata.items()}
    kind, splitter, tokens = entries.get("model"), entries.get("pre"), entries.get("tokens")
    if tokens and kind == "llama" and "scores" in entries:
        description = _sentencepiece(tokens, entries["scores"], entries.get("add_space_prefix", True))
    elif tokens and kind == "gpt2" and splitter in _SPLITTERS:
        description = {
            "model": {"merges": entries.get("merges", []), "ignore_merges": splitter == "llama-bpe"},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": _SPLITTERS[splitter]},
            "decoder": _BYTE_LEVEL,
        }
    else:
        raise ValueError(f"{path} has no tokenizer that this example knows ({kind}, {splitter}); pass --tokenizer")
    description["model"] |= {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}}
    exactly = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description["added_tokens"] = [
        {"id": i, "content": tokens[i], "special": role != _USER_DEFINED, **exactly}
        for i, role in enumerate(entries.get("token_type", []))
        if role in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    adds_start = entries.get("add_bos_token", kind == "llama" or splitter == "llama-bpe")
    prefix = (entries.get("bos_token_id", 1),) if adds_start else ()
    return Tokenizer(_parse(path, json.dumps({"version": "1.0", **description})), prefix)


def _sentencepiece(tokens: list[str], scores: list[float], adds_space: bool) -> dict[str, Any]:
    """Describes a SentencePiece vocabulary as BPE.

    SentencePiece joins whichever neighbours make the token of highest score, so that order is a list of merges.
    """
    known = set(tokens)
    best_first = (token for _, token in sorted(zip(scores, tokens, strict=True), key=lambda pair: -pair[0]))
    halves = ([token[:i], token[i:]] for token in best_first for i in range(1, len(token)))
    to_marks: list[Any] = [{"type": "Prepend", "prepend": _SPACE}] * adds_space
    to_marks.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
    to_text: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}, {"type": "ByteFallback"}]
    to_text += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": int(adds_space), "stop": 0}]
    return {
        "model": {"merges": [pair for pair in halves if known.issuperset(pair)], "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": to_marks},
        "decoder": {"type": "Sequence", "decoders": to_text},
    }


def _parse(path: pathlib.Path, description: str) -> Any:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(description)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Needed from version 1.0 on.
    except Exception as error:  # The package raises no narrower kind.
        raise ValueError(f"the tokenizer in {path} cannot be read: {error}") from None
