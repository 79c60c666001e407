"""Matches what a user calls a model against the names of the models that there are."""

import difflib
import re
import reprlib
from collections.abc import Collection

from tokenmill.checkpoint.hub.names import NAMED_FORMATS
from tokenmill.errors import ModelLoadError

_MAX_LENGTH = 4096
_DEFAULT_PARTS = re.compile(
    r"^(?:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf://|(?:registry\.ollama\.ai/)?(?:library/)?)|:latest$"
)


class UnknownModelError(ModelLoadError):
    """Says that a name fits no model, or several."""


def split_weight_format(name: str) -> tuple[str, str | None]:
    base, _, tag = name.rpartition(":")
    return (base, tag.lower()) if base and tag.lower() in NAMED_FORMATS else (name, None)


def match_name(name: str, names: Collection[str], *, must_be_unique: bool = False) -> str | None:
    """Returns the one of `names` that is meant, in any letter case. Leading parts and a tag may be left out.

    Of names that differ only in their case or their host, the first is taken, unless the match `must_be_unique`.
    """
    if name in names:
        return name
    wanted, keys = _key(name), {known: _key(known) for known in names}
    for matches in (
        [known for known, key in keys.items() if key == wanted][: None if must_be_unique else 1],
        [known for known, key in keys.items() if key.endswith(f"/{wanted}")],
        [known for known, key in keys.items() if f"/{key.partition(':')[0]}".endswith(f"/{wanted}")],
    ):
        if len(matches) > 1:
            raise UnknownModelError(f"{reprlib.repr(name)} fits several models; name one of {', '.join(matches)}")
        if matches:
            return matches[0]
    return None


def did_you_mean(name: str, names: Collection[str]) -> str:
    """Returns a question that offers the most similar of `names`, or nothing if none is close."""
    wanted = _key(name)
    depth = wanted.count("/") + 1
    keys = {known: _key(known) if ":" in wanted else _key(known).partition(":")[0] for known in names}
    endings = {"/".join(key.split("/")[-depth:]): known for known, key in reversed(keys.items())}
    close = difflib.get_close_matches(wanted, endings, n=1, cutoff=0.8)
    return f"did you mean {endings[close[0]]}?" if close else ""


def _key(name: str) -> str:
    return _DEFAULT_PARTS.sub("", name[:_MAX_LENGTH].lower())
