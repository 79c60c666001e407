"""Runs chat templates in a Jinja sandbox, with transformers' filters, globals and tags."""

import json
from collections.abc import Callable
from copy import deepcopy
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenmill.bounded_json import parse_json
from tokenmill.request_memory import check_cancelled

# llama.cpp lets a template change a list, and some keep a queue that way.
_LIST_METHODS = ("append", "extend", "insert", "pop")
_LOOKUPS_PER_CHECK = 256


class SandboxedTemplate:
    """Holds a compiled template, which cannot reach Python's internals or change the values that it is given."""

    def __init__(self, source: str) -> None:
        environment = _Environment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do", _GenerationTag],
        )
        environment.filters.update(tojson=_to_json, from_json=_from_json, fromjson=_from_json)
        environment.globals.update(
            raise_exception=_raise, strftime_now=_format_now, dict=_DictMaker(), namespace=_PublicNamespace
        )
        tree = environment.parse(source)
        texts = [node.data for node in tree.find_all(nodes.TemplateData)]
        texts += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        self.literal_text = "\0".join(texts)
        self.reads_messages = any(node.name == "messages" for node in tree.find_all(nodes.Name))
        self._changes_lists = any(node.attr in _LIST_METHODS for node in tree.find_all(nodes.Getattr))
        environment.allows_list_changes = self._changes_lists
        self._template = environment.from_string(tree)

    def render(self, values: dict[str, Any]) -> str:
        return self._template.render(deepcopy(values) if self._changes_lists else values)


class _Environment(ImmutableSandboxedEnvironment):
    allows_list_changes = False
    _num_lookups = 0

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count_lookup()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count_lookup()
        return super().getitem(obj, argument)

    def _count_lookup(self) -> None:
        """Checks now and then whether the client has left, since a template may be slow without writing anything."""
        self._num_lookups += 1
        if self._num_lookups % _LOOKUPS_PER_CHECK == 0:
            check_cancelled()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_list_change = self.allows_list_changes and type(obj) is list and attr in _LIST_METHODS
        return is_list_change or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """Renders the body of {% generation %}, a tag that marks the assistant's text for training."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_write"), [], [], body, lineno=line)

    def _write(self, caller: Callable[[], str]) -> str:
        return caller()


class _DictMaker:
    """Stands in for the class, whose unbound methods would let a template change any dict."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **items: Any) -> dict[Any, Any]:
        return dict(*pairs, **items)


class _PublicNamespace(Namespace):
    """Refuses private names, so that a template cannot define special methods that Python would call."""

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
    """Writes plain JSON. Jinja's filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _from_json(text: str) -> Any:
    return parse_json("messages", text)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
