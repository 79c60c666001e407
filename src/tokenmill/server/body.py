"""Reads a request's body, and parses it into validated fields."""

import asyncio
import difflib
import re
import reprlib
from collections.abc import Callable, Collection, Mapping, Set
from typing import Any, ClassVar, Self

import pydantic
from starlette.requests import Request

from tokenmill.bounded_json import JsonLimitError, parse_json
from tokenmill.errors import InvalidInputError, renaming
from tokenmill.notices import warn_once
from tokenmill.server.errors import HttpError
from tokenmill.server.settings import Settings
from tokenmill.validation import plain_number

_MAX_FIELDS = 256


class Fields(pydantic.BaseModel):
    """Validates a JSON object of a request. A null counts as absent."""

    model_config = pydantic.ConfigDict(strict=True, protected_namespaces=())

    # Fields of other servers that change no answer.
    ignored: ClassVar[Set[str]] = frozenset()
    # Fields that would change the answer and are not supported, each with the values at which it changes nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Other servers' names for fields, each with its name here. A dot leads into an object.
    aliases: ClassVar[Mapping[str, str]] = {}
    # Fields that may hold millions of numbers.
    token_id_fields: ClassVar[Collection[str]] = ("prompt", "tokens", "logit_bias", "stop_token_ids")

    _sent_names: dict[str, str] = pydantic.PrivateAttr(default_factory=dict)

    @property
    def sent_names(self) -> Mapping[str, str]:
        """Maps each field that was sent under an alias to that alias, for use in errors."""
        return self._sent_names

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if len(values) > _MAX_FIELDS:
            raise HttpError(400, f"an object of the request has over {_MAX_FIELDS} fields", "invalid_value")
        present = {name: plain_number(value) for name, value in values.items() if value is not None}
        for name, value in present.items():
            if name not in cls.model_fields and name not in cls.ignored:
                cls._check_unknown_field(name[:64], value)
        return present

    @classmethod
    def _check_unknown_field(cls, name: str, value: object) -> None:
        if name in cls.unsupported:
            if value not in cls.unsupported[name]:
                raise HttpError(400, f"{name} is not supported here; leave it out", "unsupported_parameter", name)
        elif likely := difflib.get_close_matches(name.lower(), [*cls.model_fields, *cls.aliases], n=1, cutoff=0.88):
            raise HttpError(400, f"{name} is not a field; did you mean {likely[0]}?", "unknown_parameter", name)
        else:
            warn_once(f"requests have a field that is not known and has no effect: {name}")

    @classmethod
    def parse(cls, content: bytes | bytearray) -> Self:
        values = _parse_object(content, cls.token_id_fields)
        sent_names = cls._resolve_aliases(values)
        with renaming(sent_names):
            fields = cls._validated(values)
        fields._sent_names = sent_names
        return fields

    @classmethod
    def _resolve_aliases(cls, values: dict[str, Any]) -> dict[str, str]:
        """Moves values from their aliases to their fields, and returns the alias that each field was sent under."""
        sent_names = {}
        for alias, name in cls.aliases.items():
            if (value := values.pop(alias, None)) in (None, ""):
                continue
            outer, _, key = name.rpartition(".")
            if outer and values.get(outer) is None:
                values[outer] = {}
            parent = values[outer] if outer else values
            if not isinstance(parent, dict) or parent.get(key) not in (None, value):
                raise InvalidInputError(alias, f"is another name for {name}, and the two differ", "give only one")
            parent[key] = value
            sent_names[name] = alias
        return sent_names

    @classmethod
    def _validated(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors(include_url=False)[0]
            field = ".".join(map(str, first["loc"]))
            if first["type"] == "missing":
                raise InvalidInputError(field, "is required") from None
            problem = "must be an object" if first["type"] == "model_type" else first["msg"]
            problem = re.sub(r"^\w+ should", "must", problem).removeprefix("Value error, ")
            raise InvalidInputError(field, f"{problem}, not {reprlib.repr(first['input'])}") from None


async def read_body(request: Request, settings: Settings, hold: Callable[[int], None]) -> bytearray:
    """Reads a body within the size and time limits. `hold` is called with each chunk's size, and may raise."""
    limit = settings.max_request_bytes
    too_large = HttpError(413, f"the body is over {limit} bytes; shorten it, or raise --max-request-bytes", "too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    content, chunks = bytearray(), request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks), settings.upload_timeout):
            content += chunk
            if len(content) > limit:
                raise too_large
            hold(len(chunk))
    except TimeoutError:
        raise HttpError(408, "the rest of the body did not arrive; send it again", "timeout") from None
    return content


def _parse_object(content: bytes | bytearray, token_id_fields: Collection[str]) -> dict[str, Any]:
    try:
        values = parse_json("request", content or b"{}", token_id_fields)
    except InvalidInputError:
        raise
    except JsonLimitError as error:
        raise HttpError(400, f"the body {error}", "invalid_json") from None
    except ValueError as error:
        raise HttpError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(values, dict):
        raise HttpError(400, "the body must be a JSON object", "invalid_json")
    return values
