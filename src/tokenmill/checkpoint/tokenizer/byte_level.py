"""Reads the byte-level vocabularies that come without a tokenizer.json: GPT-2's, tiktoken's and Mistral's Tekken."""

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from tokenmill.checkpoint.files import read_json, read_text
from tokenmill.checkpoint.gguf.merges import merges_of
from tokenmill.checkpoint.gguf.pre_tokenizers import KIMI_PATTERN, PRE_TOKENIZERS
from tokenmill.checkpoint.tokenizer.classes import byte_level_pipeline
from tokenmill.checkpoint.tokenizer.settings import Pipeline
from tokenmill.errors import ModelLoadError

# These vocabularies write a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
CHARACTER_OF = {byte: chr(byte) for byte in _PRINTABLE} | {byte: chr(256 + i) for i, byte in enumerate(_UNPRINTABLE)}
_MAX_RESERVED_TOKENS = 100_000


def read_vocab_and_merges(folder: Path) -> dict[str, Any]:
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines if line.strip() and not line.startswith("#version")]
    return {"model": {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges}}


def read_tiktoken(
    path: Path, added: Mapping[int, AddedToken], extra: Iterable[str], *, is_kimi: bool
) -> tuple[dict[str, Any], Pipeline]:
    """Reads a tiktoken file, whose lines hold a token in base64 and its rank.

    It has no regex, so Kimi's or Llama 3's is used.
    """
    try:
        pairs = [line.split() for line in read_text(path).splitlines() if line.strip()]
        vocab = {_spelled(token): int(rank) for token, rank in pairs}
    except ValueError:
        raise ModelLoadError(f"{path} has a line that is not a token and its rank; download it again") from None
    # Ids that the config skips are filled, so that the tokens after them keep theirs.
    later_ids = range(len(vocab), max(added, default=0) + 1)
    if len(later_ids) > _MAX_RESERVED_TOKENS:
        raise ModelLoadError(f"{path} has {len(vocab)} tokens, so the added token {max(added)} is not of this model")
    special = [added[index].content if index in added else f"<|reserved_token_{index}|>" for index in later_ids]
    entries = _special_entries(list(dict.fromkeys([*special, *extra])), len(vocab))
    [pattern] = PRE_TOKENIZERS["llama-bpe"].patterns
    if is_kimi:  # unlike transformers' converter, Kimi's class keeps tokens such as <think> in decoded text
        pattern, ordinary = KIMI_PATTERN, {token.content for token in added.values() if not token.special}
        entries = [entry | {"special": entry["content"] not in ordinary} for entry in entries]
    return {"model": _ranked_model(vocab), "added_tokens": entries}, byte_level_pipeline(pattern)


def read_tekken(path: Path) -> tuple[dict[str, Any], Pipeline]:
    """Reads tekken.json. The special tokens take the first ids, and the others follow in the order of their ranks."""
    saved = read_json(path)
    if saved.get("special_tokens") is None:
        raise ModelLoadError(f"{path} is of an early kind that lists no special tokens; add the model's tokenizer.json")
    try:
        config = saved["config"]
        special = [entry["token_str"] for entry in sorted(saved["special_tokens"], key=lambda entry: entry["rank"])]
        num_special = config.get("default_num_special_tokens") or len(special)
        if num_special > _MAX_RESERVED_TOKENS:
            raise ValueError(f"default_num_special_tokens is {num_special}")
        special += [f"<SPECIAL_{index}>" for index in range(len(special), num_special)]
        size = config.get("default_vocab_size") or num_special + len(saved["vocab"])
        entries = saved["vocab"][: size - num_special]
        model = _ranked_model({_spelled(entry["token_bytes"]): i for i, entry in enumerate(entries, num_special)})
        model["vocab"] |= {token: index for index, token in enumerate(special)}
        pipeline = byte_level_pipeline(config["pattern"])
    except Exception as error:  # the library raises nothing narrower for a bad pattern
        raise ModelLoadError(f"{path} is not a Tekken vocabulary ({error!r}); download it again") from None
    return {"model": model, "added_tokens": _special_entries(special, 0)}, pipeline


def _spelled(encoded: str) -> str:
    return base64.b64decode(encoded, validate=True).decode("latin-1").translate(CHARACTER_OF)


def _ranked_model(vocab: dict[str, int]) -> dict[str, Any]:
    """Returns the BPE model in which the neighbours whose union has the lowest rank merge first."""
    pairs = [merge.split(" ") for merge in merges_of(list(vocab))]
    pairs.sort(key=lambda pair: (vocab[pair[0] + pair[1]], vocab[pair[0]], vocab[pair[1]]))
    return {"type": "BPE", "vocab": vocab, "merges": pairs, "ignore_merges": True}


def _special_entries(tokens: list[str], first_id: int) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": index, "content": token, "special": True, **flags} for index, token in enumerate(tokens, first_id)]
