"""From the bytes of a request to checked fields."""

import asyncio
import difflib
import json
import logging
import re
import reprlib
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, ClassVar, NoReturn, Self

import pydantic
from starlette.requests import Request

from tokenmill.errors import InvalidInputError, renaming
from tokenmill.server.errors import HttpError
from tokenmill.server.settings import Settings
from tokenmill.validation import plain_number

logger = logging.getLogger(__name__)

MAX_DEPTH = 128
MAX_CONTAINERS = 2**17
_MAX_FIELDS = 256
_NOT_QUOTE_OR_OPENING = bytes(set(range(256)) - set(b'"[{'))
_SURROGATE = re.compile("[\ud800-\udfff]")


class Fields(pydantic.BaseModel):
    """A JSON object of a request. A null counts as absent."""

    model_config = pydantic.ConfigDict(strict=True, protected_namespaces=())

    # Fields of other servers that change no answer.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Fields that would change the answer and are not built, each with the values at which it changes nothing.
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Other servers' names for fields. A dot leads into an object.
    spellings: ClassVar[Mapping[str, str]] = {}

    _sent_names: dict[str, str] = pydantic.PrivateAttr(default_factory=dict)

    @property
    def sent_names(self) -> Mapping[str, str]:
        """Maps each field that the request spelt in another way to that spelling, for use in errors."""
        return self._sent_names

    @pydantic.model_validator(mode="before")
    @classmethod
    def _screen(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if len(values) > _MAX_FIELDS:
            raise HttpError(400, f"an object of the request has over {_MAX_FIELDS} fields", "invalid_value")
        present = {name: plain_number(value) for name, value in values.items() if value is not None}
        for name, value in present.items():
            if name not in cls.model_fields and name not in cls.harmless:
                cls._screen_other(name[:64], value)
        return present

    @classmethod
    def _screen_other(cls, name: str, value: object) -> None:
        if name in cls.not_built:
            if value not in cls.not_built[name]:
                raise HttpError(400, f"{name} is not supported here; leave it out", "unsupported_parameter", name)
        elif likely := difflib.get_close_matches(name.lower(), [*cls.model_fields, *cls.spellings], n=1, cutoff=0.88):
            raise HttpError(400, f"{name} is not a field; did you mean {likely[0]}?", "unknown_parameter", name)
        else:
            _report_once(name)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        values = _parse_json(content)
        sent_names = cls._respell(values)
        with renaming(sent_names):
            fields = cls._validated(values)
        fields._sent_names = sent_names
        return fields

    @classmethod
    def _respell(cls, values: dict[str, Any]) -> dict[str, str]:
        """Moves values from other servers' names to ours, and returns the name that each of ours was sent under."""
        sent_names = {}
        for spelling, name in cls.spellings.items():
            if (value := values.pop(spelling, None)) in (None, ""):
                continue
            outer, _, key = name.rpartition(".")
            if outer and values.get(outer) is None:
                values[outer] = {}
            holder = values[outer] if outer else values
            if not isinstance(holder, dict) or holder.get(key) not in (None, value):
                raise InvalidInputError(spelling, f"is another name for {name}, and the two differ", "give only one")
            holder[key] = value
            sent_names[name] = spelling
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
            problem = re.sub(r"^\w+ should", "must", problem)
            raise InvalidInputError(field, f"{problem}, not {reprlib.repr(first['input'])}") from None


async def read_body(request: Request, settings: Settings, hold: Callable[[int], None]) -> bytes:
    """`hold` is told of each piece's size, and may refuse it."""
    limit = settings.max_request_bytes
    too_large = HttpError(413, f"the body is over {limit} bytes; shorten it, or raise --max-request-bytes", "too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    content, pieces = bytearray(), request.stream()
    try:
        while piece := await asyncio.wait_for(anext(pieces), settings.upload_timeout):
            content += piece
            if len(content) > limit:
                raise too_large
            hold(len(piece))
    except TimeoutError:
        raise HttpError(408, "the rest of the body did not arrive; send it again", "timeout") from None
    return bytes(content)


@lru_cache(maxsize=1024)
def _report_once(name: str) -> None:
    logger.warning("requests have a field that is not known and has no effect: %s", name)


def _parse_json(content: bytes) -> dict[str, Any]:
    if _count_containers(content) > MAX_CONTAINERS:
        raise HttpError(400, f"the body has over {MAX_CONTAINERS} lists and objects; split it", "invalid_json")
    try:
        values = _mend(json.loads(content or b"{}", parse_constant=_refuse_constant), MAX_DEPTH)
    except RecursionError:
        raise HttpError(400, f"the body nests more than {MAX_DEPTH} deep; flatten it", "invalid_json") from None
    except ValueError as error:
        raise HttpError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(values, dict):
        raise HttpError(400, "the body must be a JSON object", "invalid_json")
    return values


def _count_containers(content: bytes) -> int:
    """Before parsing, which holds the GIL and turns each pair of brackets into some hundred bytes."""
    marks = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_QUOTE_OR_OPENING)
    return sum(map(len, marks.replace(b'""', b"").split(b'"')[::2]))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")


def _mend(value: Any, depth_left: int) -> Any:
    """Clients that cut text by UTF-16 units send halves of surrogate pairs, which become U+FFFD."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list | dict) and not depth_left:
        raise RecursionError
    if isinstance(value, list):
        return [item if type(item) is int else _mend(item, depth_left - 1) for item in value]
    if isinstance(value, dict):
        return {_mend(key, 0): _mend(item, depth_left - 1) for key, item in value.items()}
    return value
