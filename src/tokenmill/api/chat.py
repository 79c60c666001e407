"""Builds a chat's prompt, one way through: normalize, sanitize, fit and render, tokenize, and place the images."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from tokenmill import validation
from tokenmill.api.inputs import Chat
from tokenmill.checkpoint.local.ollama import Modelfile
from tokenmill.errors import ContextLengthError, InvalidInputError
from tokenmill.options import Options
from tokenmill.request_memory import REQUEST_MEMORY, hold
from tokenmill.text.control_tokens import Sanitizer, find_control_tokens, pattern_of
from tokenmill.text.grammars.guide import ThinkingBudget
from tokenmill.text.messages import INSTRUCTION_ROLES, REASONING_KEYS, Message, normalize, take_images, text_part
from tokenmill.text.output.detection import choose_formats
from tokenmill.text.output.formats import Expectation, ReasoningFormat, ReasoningState, ToolFormat, words
from tokenmill.text.output.parsers import TOOL_FORMATS
from tokenmill.text.output.scanner import Scanner
from tokenmill.text.plain_data import plain_data, size_of
from tokenmill.text.templates.chat_template import ChatTemplate
from tokenmill.text.templates.conversation import Conversation, ConversationRenderer
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import ToolUse, check_tool_use

if TYPE_CHECKING:
    from tokenmill.vision.processors import Tile
    from tokenmill.vision.prompts import ImagePlaceholders, PromptImages

MAX_CHARACTERS = 2**23  # a chat may have this many, since its template may drop much, such as earlier reasoning
_MAX_CHARACTERS_PER_TOKEN = 8  # raises that limit for a long context
# A template that does not read `reasoning_effort` gets a budget of this many reasoning tokens instead.
_EFFORT_BUDGETS = {"none": 0, "minimal": 128, "low": 1024, "medium": 8192, "high": None, "xhigh": None, "max": None}
# One that reads it gets the first of these levels that it accepts. Most know three levels, and some lack medium.
_EFFORT_LEVELS = {"medium": ("medium", "high")}
_EFFORT_LEVELS |= dict.fromkeys(("none", "minimal", "low"), ("low", "medium"))
_EFFORT_LEVELS |= dict.fromkeys(("high", "xhigh", "max"), ("high", "medium"))
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_SANITIZE = "sanitize_control_tokens"
_LAST_QUESTION = "zqlastqz"


@dataclass(frozen=True)
class Turn:
    """Holds a chat's prompt, and what the model's answer to it may be."""

    prompt: str
    prompt_token_ids: list[int]
    tiles: dict[int, "Tile"]  # the images' tiles, by their first positions
    use: ToolUse
    expected: Expectation
    kept_tokens: frozenset[int]  # the special tokens that the output parser must see
    budget: ThinkingBudget | None
    bad_words: tuple[str, ...]
    is_continuation: bool


class ChatFormat:
    """Builds one model's chat prompts, and knows the formats of its reasoning and tool calls."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        options: Options,
        layout: "ImagePlaceholders | None" = None,
        modelfile: Modelfile | None = None,
        why_text_only: str | None = None,
    ) -> None:
        self._modelfile = modelfile or Modelfile()
        self._template = template
        self._tokenizer = tokenizer
        self._options = options
        self._layout = layout
        self._take_images = partial(take_images, reads_images=layout is not None, why_not=why_text_only)
        formats = choose_formats(template.all_sources, template.render, options.tool_parser, options.reasoning_parser)
        self._formats = formats
        call_format = formats.tools or TOOL_FORMATS["hermes"]
        self._renderer = ConversationRenderer(template, call_format, formats.uses_template_tools)
        if layout:
            image_part = text_part(layout.in_text)
            if layout.is_written_by_template:
                image_part["type"] = "image"
            self._renderer = replace(self._renderer, image_marker=layout.marker, image_part=image_part)
        image_tokens = layout.reserved if layout else frozenset()
        self._image_tokens = pattern_of(image_tokens)
        self._control_tokens = cache(
            lambda text: pattern_of(find_control_tokens(tokenizer, text, template.listed_control_tokens) | image_tokens)
        )

    def turn(self, chat: Chat, *, add_special_tokens: bool, max_tokens: int) -> Turn:
        """Builds the prompt for the model's next turn, and refuses one far beyond `max_tokens` before tokenizing it."""
        self._hold_copy(chat, max_tokens)
        use = check_tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        if use.is_required and not self._formats.tools:
            raise InvalidInputError("tool_choice", "asks for a call, and the tool parser is none", "use auto")
        variables, budget = self._reasoning_settings(chat)
        messages, images = self._read_messages(chat, max_tokens)

        sanitizer, size = Sanitizer(), size_of([messages, use.definitions, variables])
        # Rendering copies the messages, and joins them into prompts that may take 4 bytes for each character.
        with REQUEST_MEMORY.borrow("messages", 3 * (size.num_bytes + 4 * size.num_characters)):
            conversation, variables = self._sanitized(sanitizer, Conversation(messages, use.definitions), variables)
            prompt = self._renderer.render(conversation, variables)
            reasoning = self._formats.reasoning.after(prompt) if self._formats.reasoning else None
            thought, header = self._reasoning_state(reasoning, prompt, conversation, variables)
            hold("messages", sys.getsizeof(prompt))
        if reasoning and budget == 0 and thought != "closed":
            prompt += ("" if thought == "open" else reasoning.open) + reasoning.close
            thought, header = "closed", ""

        prompt = images.expand(prompt) if images else prompt
        text, ids = self._tokenize(sanitizer, prompt, add_special_tokens, max_tokens)
        ids, tiles = images.place(ids) if images else (ids, {})

        # After earlier calls, a model goes on calling even without tools in its prompt.
        must_not_call = not use.allowed and any("tool_calls" in message for message in messages)
        calls = self._formats.tools if use.allowed or must_not_call else None
        max_calls = 0 if must_not_call else None if use.is_parallel else 1
        schemas = {tool.name: tool.schema for tool in use.allowed}
        markers = repr([astuple(output_format) for output_format in (reasoning, calls) if output_format])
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

    def _hold_copy(self, chat: Chat, max_tokens: int) -> None:
        """Counts the checked copy that will be made of a chat, and refuses one with too much text to render."""
        messages, _ = self._take_images(chat.messages)
        size = size_of([messages, chat.tools, chat.chat_template_kwargs])
        if size.num_characters > (limit := max(MAX_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * max_tokens)):
            cause = f"have {size.num_characters} characters, with any tools and documents, and the limit is {limit}"
            raise ContextLengthError("messages", cause, "shorten them")
        hold("messages", size.num_bytes)

    def _reasoning_settings(self, chat: Chat) -> tuple[dict[str, Any], int | None]:
        """Returns the template's variables and the reasoning budget that the request asks for."""
        validation.instance("chat_template_kwargs", chat.chat_template_kwargs, Mapping | None, "a dict")
        variables, budget = plain_data("chat_template_kwargs", chat.chat_template_kwargs or {}), chat.reasoning_budget
        if chat.reasoning_effort is not None:
            effort = validation.one_of("reasoning_effort", chat.reasoning_effort, _EFFORT_BUDGETS)
            level = self._effort_level(effort)
            variables |= {"reasoning_effort": level} if level else {}
            if budget is None and (effort == "none" or not level):
                budget = _EFFORT_BUDGETS[effort]
        if chat.reasoning_effort is not None or budget is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, budget != 0)
        return variables, budget

    def _effort_level(self, effort: str) -> str | None:
        """Returns the nearest level that the template takes, or None if it knows nothing of effort."""
        if "reasoning_effort" not in self._template.all_sources:
            return None
        levels = _EFFORT_LEVELS[effort]
        return next((level for level in levels if self._template.takes({"reasoning_effort": level})), None)

    def _read_messages(self, chat: Chat, max_tokens: int) -> tuple[list[Message], "PromptImages | None"]:
        """Normalizes the messages, and reads their images."""
        bare, sources = self._take_images(chat.messages)
        messages = [_without_channels(message, self._formats.reasoning) for message in normalize(bare)]
        messages = _with_opening(messages, self._modelfile)
        if not (sources and self._layout):
            return messages, None
        from tokenmill.vision.prompts import PromptImages

        return messages, PromptImages(self._layout, self._options, sources, chat.downloads or {}, max_tokens)

    def _sanitized(
        self, sanitizer: Sanitizer, conversation: Conversation, variables: dict[str, Any]
    ) -> tuple[Conversation, dict[str, Any]]:
        """Hides typed control tokens, except in the model's own turns. Only an image may bring an image's tokens."""
        variables = dict(variables)
        switch = variables.pop(_SANITIZE, None)
        tokens = self._image_tokens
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
        """Returns the prompt's text and ids, with typed control tokens restored as plain text."""
        is_tokenized_again = self._layout is not None and not self._layout.is_written_by_template
        text = sanitizer.restore(prompt, disarms=is_tokenized_again)
        source = text if is_tokenized_again else prompt
        return text, sanitizer.encode(source, self._tokenizer, max_tokens, add_special_tokens=add_special_tokens)

    def _reasoning_state(
        self, reasoning: ReasoningFormat | None, prompt: str, conversation: Conversation, variables: Mapping[str, Any]
    ) -> tuple[ReasoningState, str]:
        """Returns whether the prompt ends before, in or after the reasoning, and any open channel header."""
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

    def _budget(self, reasoning: ReasoningFormat, thought: ReasoningState, tokens: int) -> ThinkingBudget:
        opening = reasoning.open.strip() if thought == "before" and reasoning.unopened == "answer" else ""
        closing_ids = self._tokenizer.encode(reasoning.close, add_special_tokens=False)
        return ThinkingBudget(tokens, opening.encode(), words(reasoning.close)[0].encode(), closing_ids)


def _with_opening(messages: list[Message], modelfile: Modelfile) -> list[Message]:
    """Adds an Ollama model's system prompt, unless the chat starts with its own, and then the model's messages."""
    system = messages[:1] if messages[0]["role"] in INSTRUCTION_ROLES else []
    rest = messages[len(system) :]
    if modelfile.system and not system:
        system = [{"role": "system", "content": modelfile.system}]
    return [*system, *(normalize(modelfile.messages) if modelfile.messages else ()), *rest]


def _starts_of_calls(tool_format: ToolFormat, messages: Sequence[Message]) -> tuple[str, ...]:
    """Returns the strings that a model cannot start a call without, and has no other use for."""
    # Without its bracket, so that the model turns away sooner than at a marker's last character.
    starts = [trigger.removesuffix(">") for trigger in tool_format.triggers]
    if tool_format.leading:
        lead = tool_format.opening + tool_format.head
        names = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
        starts += [lead[lead.find(mark) :] + name for mark in tool_format.leading for name in sorted(names)[:64]]
    return tuple(starts)


def _without_channels(message: Message, reasoning: ReasoningFormat | None) -> Message:
    """Splits raw output that a client sent back as content, which templates with channels refuse."""
    content, channels = message.get("content"), reasoning.channels if reasoning else None
    if message["role"] != "assistant" or not isinstance(content, str) or not channels or channels.body not in content:
        return message
    pieces = Scanner(Expectation(reasoning=reasoning)).feed(content, is_last=True)
    thought, text = ("".join(piece.text for piece in pieces if piece.kind == kind) for kind in ("reasoning", "text"))
    return {**message, "content": text, **(dict.fromkeys(REASONING_KEYS, thought) if thought else {})}
