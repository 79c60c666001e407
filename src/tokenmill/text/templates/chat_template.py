"""Turns messages into a prompt with the model's chat template, as transformers' apply_chat_template does."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import jinja2

from tokenmill import validation
from tokenmill.checkpoint.config import Config
from tokenmill.errors import InvalidInputError
from tokenmill.text.messages import REASONING_KEYS, Message
from tokenmill.text.plain_data import plain_data
from tokenmill.text.templates.capabilities import PROBE_TOOL, Capabilities, CapabilityProbe
from tokenmill.text.templates.message_fitting import fit_messages
from tokenmill.text.templates.sandbox import SandboxedTemplate

_FIX = "give one with `chat_template`, or complete a plain prompt"
# In transformers these replace the conversation or change its tokens. As mere variables they would do neither.
_RESERVED = ("messages", "conversation", "padding", "truncation", "tokenizer_kwargs")
_CONTINUE = "continue_final_message"


class ChatTemplate:
    """Holds a model's default template and its named ones. It is safe to share between threads."""

    def __init__(self, tokenizer_config: Config, named_tokens: Mapping[str, str]) -> None:
        self._sources = template_sources(tokenizer_config.get("chat_template"))
        if "default" not in self._sources:
            raise InvalidInputError("messages", "need a chat template, and this model has none", _FIX)
        listed = tokenizer_config.get("chat_control_tokens")
        self.listed_control_tokens: list[str] | None = listed if isinstance(listed, list) else None
        self.all_sources = "\n".join(self._sources.values())
        # Each is compiled on first use, so that a fault in one template does not cost the others.
        self._template = cache(lambda name: _Template(self._sources[name], named_tokens))
        self.reads_messages = self._template("default").compiled.reads_messages

    def tool_capabilities(self) -> Capabilities:
        return self._template("tool_use" if "tool_use" in self._sources else "default").caps_with_tools

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Renders normalized messages. `variables` are the keywords of apply_chat_template."""
        variables = _checked(variables)
        template = self._select(variables)
        variables.pop("chat_template", None)
        if continued := variables.pop(_CONTINUE, None):
            key = "content" if continued is True else continued
            return _render_open_ended(lambda marked: template.render(marked, variables), messages, key)
        return template.render(messages, variables)

    def takes(self, variables: Mapping[str, Any]) -> bool:
        """Returns whether the template renders a plain question with these variables."""
        try:
            self.render([{"role": "user", "content": "Hello"}], variables)
        except InvalidInputError:
            return False
        return True

    def literal_text(self, variables: Mapping[str, Any]) -> str:
        """Returns the text and the string constants of the template that these variables select."""
        return self._select(variables).compiled.literal_text

    def _select(self, variables: Mapping[str, Any]) -> "_Template":
        name = variables.get("chat_template")
        if name is None:
            name = "tool_use" if variables["tools"] and "tool_use" in self._sources else "default"
        # Only a name: a request must not bring a program of its own.
        return self._template(validation.one_of("chat_template_kwargs.chat_template", name, self._sources))


class _Template:
    """Holds one compiled template and its capabilities, with and without tools."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._named_tokens = named_tokens
        try:
            self.compiled = SandboxedTemplate(source)
        except (jinja2.TemplateError, SyntaxError, ValueError, RecursionError) as error:
            cause = f"need a chat template, and this model's does not compile ({error})"
            raise InvalidInputError("messages", cause, _FIX) from None
        # Many templates take another path when there are tools, and some work only then.
        with_tools, without_tools = _checked({"tools": [PROBE_TOOL]}), _checked({})
        self.caps_with_tools = CapabilityProbe(lambda messages: self._run(messages, with_tools)).run()
        self._caps_without_tools = CapabilityProbe(lambda messages: self._run(messages, without_tools)).run()

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        fitted = fit_messages(messages, self.caps_with_tools if variables["tools"] else self._caps_without_tools)
        try:
            return self._run(fitted, variables)
        except Exception as error:  # a template is a program, and may fail in any way
            reason = " ".join(str(error)[:300].split())  # it may quote a whole message
            raise InvalidInputError("messages", f"were refused by the chat template: {reason}") from None

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        values = {**self._named_tokens, **variables, "messages": messages}
        try:
            return self.compiled.render(values)
        except TypeError:
            if values["tools"] is not None:
                raise
            return self.compiled.render(values | {"tools": []})  # some templates loop over the tools unguarded


def _render_open_ended(render: Callable[[Sequence[Message]], str], messages: Sequence[Message], key: str) -> str:
    """Renders with a unique mark after the last message's `key`, and cuts the prompt at that mark."""
    mark = uuid.uuid4().hex.upper()
    marked: object
    # The space after the mark shows whether the template trims.
    match messages[-1].get(key):
        case str(text):
            marked = f"{text}{mark} "
        case [*others, {"text": str(text)} as part] if key == "content":
            marked = [*others, {**part, "text": f"{text}{mark} "}]
        case _:
            raise InvalidInputError(_CONTINUE, "needs text to continue, and the last message has none in that field")
    keys = REASONING_KEYS if key in REASONING_KEYS else (key,)
    prompt = render([*messages[:-1], {**messages[-1], **dict.fromkeys(keys, marked)}])
    before, found, after = prompt.rpartition(mark)
    if not found or text.strip() not in before:
        raise InvalidInputError(
            _CONTINUE, "cannot be honoured: the chat template drops or rewrites the text to continue"
        )
    # A template may write the message twice.
    return (before if after.startswith(" ") else before.rstrip()).replace(f"{mark} ", "").replace(mark, "")


def template_sources(setting: object) -> dict[str, str]:
    """Returns the templates by name, from one template, a dict of them, or a list of named entries."""
    if isinstance(setting, list):
        setting = {str(entry.get("name")): entry.get("template") for entry in setting if isinstance(entry, dict)}
    named = setting if isinstance(setting, dict) else {"default": setting}
    return {name: text.removeprefix("\ufeff") for name, text in named.items() if isinstance(text, str) and text.strip()}


def _checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a checked copy of a template's variables, with the defaults that apply_chat_template gives them."""
    variables: dict[str, Any] = plain_data("chat_template_kwargs", keywords)
    for name in _RESERVED:
        if name in variables:
            raise InvalidInputError(f"chat_template_kwargs.{name}", "cannot be set", "remove it")
    continued = variables.get(_CONTINUE)
    validation.instance(_CONTINUE, continued, bool | str | None, "true, false or the name of a message's field")
    if variables.get("add_generation_prompt") is None:
        variables["add_generation_prompt"] = not continued
    if validation.boolean("add_generation_prompt", variables["add_generation_prompt"]) and continued:
        raise InvalidInputError(_CONTINUE, "cannot be combined with add_generation_prompt", "drop one")
    # Clients send an empty list to mean no tools, and many templates would announce it.
    variables["tools"] = _dicts("tools", variables.get("tools")) or None
    variables["documents"] = _dicts("documents", variables.get("documents"))
    return variables


def _dicts(field: str, value: object) -> list[dict[str, Any]] | None:
    if not isinstance(value, list | None):
        validation.refuse(field, "a list of dicts", value)
    for index, item in enumerate(value or ()):
        validation.instance(f"{field}[{index}]", item, dict, "a dict")
    return value
