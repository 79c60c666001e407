"""Reads the added and special tokens that a folder lists outside its tokenizer.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from tokenmill.checkpoint.config import Config

# In the order in which those that the vocabulary lacks get their ids.
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenLists:
    by_id: Mapping[int, AddedToken] = field(default_factory=dict)  # the ids only give the order of adding
    is_complete: bool = False  # whether `by_id` stands in for the list in tokenizer.json, or only adds to it
    named: Sequence[AddedToken] = ()  # bos_token and the like
    extra: Sequence[AddedToken] = ()
    resets_special: bool = False  # whether the named and extra tokens end up special, and lose their other flags


def named_tokens(config: Config) -> dict[str, AddedToken]:
    """Returns the token of every key that ends in _token, and the model's own tokens where they come with names."""
    values = dict.fromkeys(_STANDARD_NAMES)
    values |= {key: value for key, value in config.values.items() if key.endswith("_token")}
    for group in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(named := config.get(group), dict):
            values |= named
    tokens = {key: _token(value, special=True) for key, value in values.items()}
    return {key: token for key, token in tokens.items() if token is not None}


def spelling_of(config: Config, name: str) -> str | None:
    """Returns the text of a named token, such as "unk_token", or None if the config has none."""
    token = _token(config.get(name))
    return None if token is None else token.content


def extra_tokens(config: Config) -> list[AddedToken] | None:
    """Returns the special tokens without names, or None if the config has no such list, not even an empty one."""
    listed = config.get("extra_special_tokens")
    if not listed or isinstance(listed, dict):  # an object holds named tokens
        listed = config.get("additional_special_tokens", listed)
    if not isinstance(listed, list):
        return None
    tokens = (_token(value, special=True if isinstance(value, str) else None) for value in listed)
    return [token for token in tokens if token is not None]


def tokens_by_id(folder: Path, config: Config, extra: Sequence[AddedToken]) -> dict[int, AddedToken]:
    """Reads added_tokens_decoder, or else added_tokens.json, which does not say which of its tokens are special."""
    tokens = {}
    if "added_tokens_decoder" in config:
        for index, value in config.section("added_tokens_decoder").values.items():
            if not index.isdecimal() or (token := _token(value)) is None:
                config.fail(f"added_tokens_decoder must map ids to objects with a content, and {index!r} does not")
            tokens[int(index)] = token
        return tokens
    listed = Config.read(folder / "added_tokens.json", required=False)
    special = {spelling_of(config, name) for name in _STANDARD_NAMES} | {token.content for token in extra}
    for text in listed.values:
        tokens[listed.size(text, low=0)] = AddedToken(text, special=text in special, normalized=text not in special)
    return tokens


def add_tokens(tokenizer: tokenizers.Tokenizer, saved: Mapping[int, AddedToken], lists: TokenLists) -> None:
    """Adds the tokens in transformers' order. `saved` has those of tokenizer.json, which may be there already."""
    present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    by_id = lists.by_id if lists.is_complete else {**lists.by_id, **saved}
    wanted = {token.content: token for _, token in sorted(by_id.items())}
    known = wanted.keys() | present.keys()
    wanted |= {token.content: token for token in (*lists.named, *lists.extra) if token.content not in known}
    changed = [token for text, token in wanted.items() if text not in present or _flags(token) != _flags(present[text])]
    names = {token.content for token in lists.named}
    tokenizer.add_tokens([with_flags(token, special=True) if token.content in names else token for token in changed])
    if lists.resets_special:
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in (*lists.named, *lists.extra)])
    known |= wanted.keys()
    _restore(tokenizer, {index: token for index, token in saved.items() if token.content not in known})


def _restore(tokenizer: tokenizers.Tokenizer, forgotten: Mapping[int, AddedToken]) -> None:
    """Adds the tokens that only tokenizer.json lists, wherever they can keep the ids that the model knows."""
    if not forgotten:
        return
    restored, next_id = [], tokenizer.get_vocab_size()
    for index, token in sorted(forgotten.items()):
        if index == next_id:
            next_id += 1
        elif tokenizer.token_to_id(token.content) != index:
            continue
        restored.append(token)
    tokenizer.add_tokens(restored)


def with_flags(token: AddedToken, **flags: bool) -> AddedToken:
    return AddedToken(token.content, **_flags(token) | flags)


def _flags(token: AddedToken) -> dict[str, bool]:
    return {name: getattr(token, name) for name in _FLAGS}


def _token(value: Any, special: bool | None = None) -> AddedToken | None:
    """Reads a token from its text, or from an object with its content and flags. Anything else gives None."""
    fields = value if isinstance(value, dict) else {"content": value}
    if not isinstance(fields.get("content"), str):
        return None
    flags = {name: bool(fields[name]) for name in _FLAGS if fields.get(name) is not None}
    return AddedToken(fields["content"], **flags | ({} if special is None else {"special": special}))
