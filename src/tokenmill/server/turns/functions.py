"""Gathers a request's tools as chat's functions."""

import logging
from functools import lru_cache

from tokenmill.errors import InvalidInputError
from tokenmill.server.reply import Json
from tokenmill.server.turns.given import Given
from tokenmill.text.tools import MAX_TOOLS

logger = logging.getLogger(__name__)


class Functions:
    def __init__(self) -> None:
        self.definitions: list[Json] = []
        self.field_names: dict[str, str] = {}  # for `renaming`: skipping and nesting move a tool from its place

    def add(self, tool: Given, name: str, description: str, schema: Given) -> None:
        if len(self.definitions) == MAX_TOOLS:
            raise InvalidInputError("tools", f"has over {MAX_TOOLS} functions; send fewer")
        place = f"tools[{len(self.definitions)}]"
        self.field_names |= {f"{place}.function.parameters": schema.field, f"{place}.function": tool.field}
        self.field_names[place] = tool.field
        function: Json = {"name": name} | ({"description": description} if description else {})
        function["parameters"] = {"type": "object", "properties": {}} if schema.value is None else schema.object()
        if tool["strict"].flag():
            function["strict"] = True
        self.definitions.append({"type": "function", "function": function})


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def report_skipped(kind: str) -> None:
    """Agents offer their vendor's tools with every request, so a refusal would shut them out."""
    warn_once(f"tools of type {kind[:64]!r} are built into their vendor's service, and are not offered to the model")


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
