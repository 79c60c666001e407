"""Renders a model's chat template in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.checkpoint.config import Config
from tokenmill.errors import InvalidInputError
from tokenmill.text.messages import Message

_FIX = "name a file that has one with --tokenizer-config, or complete a plain prompt"


class ChatTemplate:
    def __init__(self, tokenizer_config: Config, named_tokens: Mapping[str, str]) -> None:
        source = tokenizer_config.get("chat_template")
        if isinstance(source, list):
            named = [entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default"]
            source = named[0].get("template") if named else None
        if not isinstance(source, str) or not source.strip():
            raise InvalidInputError("messages", f"need a chat template, and this model has none; {_FIX}")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(named_tokens, raise_exception=_raise, strftime_now=_format_now)
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise InvalidInputError(
                "messages", f"need a chat template, and this model's does not compile ({error}); {_FIX}"
            ) from None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidInputError("messages", f"were refused by the chat template: {error}") from None


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
