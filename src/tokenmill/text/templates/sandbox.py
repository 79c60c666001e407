"""The Jinja that chat templates are written in: transformers' filters, globals and tags, in a sandbox."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise, strftime_now=_format_now, dict=_DictMaker(), namespace=_PublicNamespace
    )
    return environment.from_string(source)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it is only a call block, with that scope."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_write"), [], [], body, lineno=line)

    def _write(self, caller: Callable[[], str]) -> str:
        return caller()


class _DictMaker:
    """Stands in for the class, whose unbound methods would let a template change any dict."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **items: Any) -> dict[Any, Any]:
        return dict(*pairs, **items)


class _PublicNamespace(Namespace):
    """Without private names, a template cannot give a namespace the special methods that Python code looks for."""

    def __init__(self, /, *pairs: Any, **items: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*pairs, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
