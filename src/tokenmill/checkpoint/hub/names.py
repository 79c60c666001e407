"""Parses the name of a model on the Hub: its id, an id with a GGUF tag, or a link to it."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from tokenmill import validation
from tokenmill.errors import InvalidInputError

NAMED_FORMATS = ("int8", "int4")  # the weight formats that a tag may ask for, unless the model is GGUF
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_HOST = r"(?i:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf://)"
_ID = re.compile(rf"{_HOST}?(?P<repo_id>{_WORD}(?:/{_WORD})?)(?::(?P<tag>{_WORD}))?")
_LINK = re.compile(
    rf"{_HOST}(?P<repo_id>{_WORD}(?:/{_WORD})?)"
    r"(?:/(?P<view>tree|blob|resolve)/(?P<revision>(?:refs/pr/)?[\w.%-]+)(?:/(?P<path>[^?#]*))?)?/?(?:[?#].*)?"
)


class HubName(NamedTuple):
    repo_id: str
    tag: str = ""  # as in Ollama, and no git tag: a quantization, a subfolder or a GGUF file's name
    revision: str | None = None


def is_hub_name(name: object) -> bool:
    return _parse(name) is not None


def parse_hub_name(field: str, name: object, revision: str | None = None) -> HubName:
    """Splits a name into its parts. `revision` is the one that was given beside the name."""
    parsed = _parse(name)
    if parsed is None:
        validation.refuse(field, "a Hub id such as org/name", name)
    if revision and parsed.revision and revision != parsed.revision:
        raise InvalidInputError("revision", f"is {revision}, and the link names {parsed.revision}", "leave one out")
    return parsed._replace(revision=revision or parsed.revision)


def _parse(name: object) -> HubName | None:
    if not isinstance(name, str) or ".." in unquote(name):
        return None
    if match := _ID.fullmatch(name):
        tag = match["tag"] or ""
        return HubName(match["repo_id"], "" if tag.lower() == "latest" else tag)  # Ollama's word for the default
    if match := _LINK.fullmatch(name):
        path, revision = unquote(match["path"] or "").rstrip("/"), unquote(match["revision"] or "main")
        if not all(part.strip(".") for part in revision.split("/")):  # it becomes a path in the cache
            return None
        # A link to a top-level file, such as config.json, means the whole repository. A GGUF file is a model itself.
        selects_model = match["view"] == "tree" or "/" in path or path.lower().endswith(".gguf")
        return HubName(match["repo_id"], path if selects_model else "", None if revision == "main" else revision)
    return None
