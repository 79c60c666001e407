"""Builds a chat's prompt, one way through: normalize, sanitize, fit and render, tokenize, and place the images."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from tokenmill import validation
from tokenmill.api.inputs import Chat
from tokenmill.errors import InvalidInputError
from tokenmill.options import Options
from tokenmill.text.control_tokens import Sanitizer, find_control_tokens, pattern_of
from tokenmill.text.grammars.guide import ThinkingBudget
from tokenmill.text.messages import REASONING_KEYS, Message, normalize, spell_images, take_images
from tokenmill.text.output.detection import choose_formats
from tokenmill.text.output.formats import ReasoningFormat, ToolFormat, words
from tokenmill.text.output.parsers import TOOL_FORMATS
from tokenmill.text.output.scanner import Expectation, Scanner
from tokenmill.text.plain_data import plain_data
from tokenmill.text.prompt_length import check_prompt_length
from tokenmill.text.templates.chat_template import ChatTemplate
from tokenmill.text.templates.conversation import Conversation, ConversationRenderer
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import ToolUse, check_tool_use

if TYPE_CHECKING:
    from tokenmill.vision.processors import Tile
    from tokenmill.vision.prompts import ImagePlaceholders, PromptImages

# The most tokens of reasoning, for a template that does not know of effort.
_BUDGETS = {"none": 0, "minimal": 128, "low": 1024, "medium": 8192, "high": None, "xhigh": None, "max": None}
# What to tell a template that does, in order of preference. Most know three levels, and some lack medium.
_LEVELS = {"medium": ("medium", "high")}
_LEVELS |= dict.fromkeys(("none", "minimal", "low"), ("low", "medium"))
_LEVELS |= dict.fromkeys(("high", "xhigh", "max"), ("high", "medium"))
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_SANITIZE = "sanitize_control_tokens"
_LAST_QUESTION = "zqlastqz"

Thought = Literal["before", "open", "closed"]


@dataclass(frozen=True)
class Turn:
    """Holds a chat's prompt, and what the model's answer to it may be."""

    prompt: str
    prompt_token_ids: list[int]
    tiles: dict[int, "Tile"]  # of images, by their first positions
    use: ToolUse
    expected: Expectation
    kept_tokens: frozenset[int]  # special ones that the scanner must see
    budget: ThinkingBudget | None
    bad_words: tuple[str, ...]
    is_continuation: bool


class ChatFormat:
    """Knows how one model holds a conversation."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, options: Options, layout: "ImagePlaceholders | None" = None
    ) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._options = options
        self._layout = layout
        formats = choose_formats(template.all_sources, template.render, options.tool_parser, options.reasoning_parser)
        self._formats = formats
        self._renderer = ConversationRenderer(
            template,
            formats.tools or TOOL_FORMATS["hermes"],
            formats.is_templates_own,
            layout.marker if layout else None,
        )
        image_tokens = layout.reserved if layout else frozenset()
        self._image_tokens = pattern_of(image_tokens)
        self._control_tokens = cache(
            lambda text: pattern_of(find_control_tokens(tokenizer, text, template.listed_control_tokens) | image_tokens)
        )

    def turn(self, chat: Chat, *, add_special_tokens: bool, max_tokens: int) -> Turn:
        """A prompt far beyond `max_tokens` is refused before it is tokenized."""
        use = check_tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        if use.is_required and not self._formats.tools:
            raise InvalidInputError("tool_choice", "asks for a call, and the tool parser is none", "use auto")
        variables, budget = self._reasoning_settings(chat)
        messages, images = self._read_messages(chat, max_tokens)

        sanitizer = Sanitizer()
        conversation, variables = self._sanitized(sanitizer, Conversation(messages, use.definitions), variables)
        if self._layout:
            spell_images(conversation.messages, self._layout.in_text, as_text=not self._layout.is_written_by_template)
        prompt = self._renderer.render(conversation, variables)

        reasoning = self._formats.reasoning.after(prompt) if self._formats.reasoning else None
        thought, header = self._find_thought(reasoning, prompt, conversation, variables)
        if reasoning and budget == 0 and thought != "closed":
            prompt += ("" if thought == "open" else reasoning.open) + reasoning.close
            thought, header = "closed", ""

        text, ids = self._tokenize(
            sanitizer, images.expand(prompt) if images else prompt, add_special_tokens, max_tokens
        )
        ids, tiles = images.place(ids) if images else (ids, {})

        # After earlier calls, a model goes on calling even without tools in its prompt.
        must_not_call = not use.allowed and any("tool_calls" in message for message in messages)
        calls = self._formats.tools if use.allowed or must_not_call else None
        max_calls = 0 if must_not_call else None if use.is_parallel else 1
        schemas = {tool.name: tool.schema for tool in use.allowed}
        markers = repr([astuple(form) for form in (reasoning, calls) if form])
        return Turn(
            text,
            ids,
            tiles,
            use,
            Expectation(reasoning, calls, schemas, max_calls, thought, header),
            self._tokenizer.special_ids_in(markers),
            self._budget(reasoning, thought, budget) if reasoning and budget and thought != "closed" else None,
            _starts_of_calls(calls, messages) if calls and must_not_call else (),
            bool(variables.get("continue_final_message")),
        )

    def _reasoning_settings(self, chat: Chat) -> tuple[dict[str, Any], int | None]:
        if not isinstance(chat.chat_template_kwargs, Mapping | None):
            validation.refuse("chat_template_kwargs", "a dict", chat.chat_template_kwargs)
        variables, budget = plain_data("chat_template_kwargs", chat.chat_template_kwargs or {}), chat.reasoning_budget
        if chat.reasoning_effort is not None:
            effort = validation.one_of("reasoning_effort", chat.reasoning_effort, _BUDGETS)
            level = self._effort_level(effort)
            variables |= {"reasoning_effort": level} if level else {}
            if budget is None and (effort == "none" or not level):
                budget = _BUDGETS[effort]
        if chat.reasoning_effort is not None or budget is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, budget != 0)
        return variables, budget

    def _effort_level(self, effort: str) -> str | None:
        """Returns the nearest level that the template takes, or None if it knows nothing of effort."""
        if "reasoning_effort" not in self._template.all_sources:
            return None
        return next((level for level in _LEVELS[effort] if self._template.takes({"reasoning_effort": level})), None)

    def _read_messages(self, chat: Chat, max_tokens: int) -> tuple[list[Message], "PromptImages | None"]:
        given, sources = take_images(chat.messages, reads_images=self._layout is not None)
        messages = [_without_channels(message, self._formats.reasoning) for message in normalize(given)]
        if not (sources and self._layout):
            return messages, None
        from tokenmill.vision.prompts import PromptImages

        return messages, PromptImages(self._layout, self._options, sources, max_tokens)

    def _sanitized(
        self, sanitizer: Sanitizer, conversation: Conversation, variables: dict[str, Any]
    ) -> tuple[Conversation, dict[str, Any]]:
        """Hides typed control tokens, except in the model's own turns. Only an image may bring an image's tokens."""
        variables = dict(variables)
        switch = variables.pop(_SANITIZE, None)
        tokens: re.Pattern[str] = self._image_tokens
        if switch is None or validation.boolean(f"chat_template_kwargs.{_SANITIZE}", switch):
            tokens = self._control_tokens(self._template.literal_text({"tools": conversation.tools} | variables))
        messages = [
            sanitizer.hide(message, self._image_tokens if message["role"] == "assistant" else tokens)
            for message in conversation.messages
        ]
        return Conversation(messages, sanitizer.hide(conversation.tools, tokens)), sanitizer.hide(variables, tokens)

    def _tokenize(
        self, sanitizer: Sanitizer, prompt: str, add_special_tokens: bool, max_tokens: int
    ) -> tuple[str, list[int]]:
        is_tokenized_again = self._layout is not None and not self._layout.is_written_by_template
        text = sanitizer.restore_disarmed(prompt) if is_tokenized_again else sanitizer.restore(prompt)
        check_prompt_length("messages", text, self._tokenizer, max_tokens)
        return text, sanitizer.encode(
            text if is_tokenized_again else prompt, self._tokenizer, add_special_tokens=add_special_tokens
        )

    def _find_thought(
        self, reasoning: ReasoningFormat | None, prompt: str, conversation: Conversation, variables: Mapping[str, Any]
    ) -> tuple[Thought, str]:
        """Returns where the prompt leaves the model, and with channels its last message so far."""
        if not reasoning:
            return "closed", ""
        if channels := reasoning.channels:
            header = prompt.rpartition(channels.start)[2] if channels.start in prompt else ""
            if channels.body not in header or any(end in header for end in channels.ends):
                return "before", ""
            return "open" if reasoning.open in header else "closed", header
        opening, last = reasoning.open.strip(), conversation.messages[-1]
        if variables.get("continue_final_message"):
            # The turn is rendered by itself, since an earlier one may mention a marker or leave its thought open.
            alone = Conversation([{"role": "user", "content": _LAST_QUESTION}, last], conversation.tools)
            prompt = self._renderer.render(alone, variables).rpartition(_LAST_QUESTION)[2]
            if prompt.rfind(opening) > prompt.rfind(reasoning.close):
                return "open", ""
            if last.get("content"):
                return "closed", ""
        ending = prompt.rstrip()
        if ending.endswith(opening):
            return "open", ""
        is_off = any(variables.get(switch) is False for switch in _THINKING_SWITCHES)
        return "closed" if is_off or ending.endswith(reasoning.close.strip()) else "before", ""

    def _budget(self, reasoning: ReasoningFormat, thought: str, tokens: int) -> ThinkingBudget:
        opening = reasoning.open.strip() if thought == "before" and reasoning.unopened == "answer" else ""
        closing_ids = self._tokenizer.encode(reasoning.close, add_special_tokens=False)
        return ThinkingBudget(tokens, opening.encode(), words(reasoning.close)[0].encode(), closing_ids)


def _starts_of_calls(form: ToolFormat, messages: Sequence[Message]) -> tuple[str, ...]:
    """Returns the strings that a model cannot start a call without, and has no other use for."""
    # Without its bracket, so that the model turns away sooner than at a marker's last character.
    starts = [trigger.removesuffix(">") for trigger in form.triggers]
    if form.leading:
        lead = form.opening + form.head
        names = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
        starts += [lead[lead.find(mark) :] + name for mark in form.leading for name in sorted(names)[:64]]
    return tuple(starts)


def _without_channels(message: Message, reasoning: ReasoningFormat | None) -> Message:
    """Splits raw output that a client sent back as content, which templates with channels refuse."""
    content, channels = message.get("content"), reasoning and reasoning.channels
    if message["role"] != "assistant" or not isinstance(content, str) or not channels or channels.body not in content:
        return message
    pieces = Scanner(Expectation(reasoning=reasoning)).feed(content, is_last=True)
    thought, text = ("".join(piece.text for piece in pieces if piece.kind == kind) for kind in ("reasoning", "text"))
    return {**message, "content": text, **(dict.fromkeys(REASONING_KEYS, thought) if thought else {})}
