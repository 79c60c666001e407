"""From a conversation with its tools to a prompt, and to what its output may hold."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any, Literal

from tokenmill import validation
from tokenmill.api.calls import Chat
from tokenmill.errors import InvalidInputError
from tokenmill.options import Options
from tokenmill.text.grammars.guide import ThinkingBudget
from tokenmill.text.messages import REASONING_KEYS, Message, normalize, spell_images
from tokenmill.text.output.detection import choose_formats
from tokenmill.text.output.formats import TOOL_FORMATS, ReasoningFormat, words
from tokenmill.text.output.scanner import Expectation, Scanner
from tokenmill.text.templates.chat_template import ChatTemplate
from tokenmill.text.templates.tool_prompt import with_calls_as_text, with_tools
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import ToolUse, check_tool_use

if TYPE_CHECKING:
    from tokenmill.vision.prompts import PictureSet

# The most tokens of reasoning, for a template that does not know of effort.
_BUDGETS = {"none": 0, "minimal": 128, "low": 1024, "medium": 8192, "high": None, "xhigh": None, "max": None}
_THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Turn:
    prompt: str
    use: ToolUse
    expected: Expectation
    kept_tokens: frozenset[int]  # special ones that the scanner must see
    budget: ThinkingBudget | None


class ChatFormat:
    """How one model holds a conversation."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, options: Options) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._formats = choose_formats(
            template.all_sources, template.render, options.tool_parser, options.reasoning_parser
        )

    def turn(self, chat: Chat, pictures: "PictureSet | None" = None) -> Turn:
        use = check_tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        calls, reasoning = self._formats.tools if use.allowed else None, self._formats.reasoning
        if use.is_required and not calls:
            raise InvalidInputError("tool_choice", "asks for a call, and the tool parser is none; use auto")
        variables, budget = self._reasoning_settings(chat)
        messages = normalize(chat.messages)
        if pictures:
            messages, definitions = pictures.defused([messages, use.definitions])
            spell_images(messages, pictures.in_text)
            prompt = pictures.expand(self._render(messages, definitions, variables))
        else:
            prompt = self._render(messages, use.definitions, variables)
        thought, header = _find_thought(prompt, reasoning, variables) if reasoning else ("closed", "")
        if reasoning and budget == 0 and thought != "closed":
            prompt += ("" if thought == "open" else reasoning.open) + reasoning.close
            thought, header = "closed", ""
        schemas = {tool.name: tool.schema for tool in use.allowed}
        expected = Expectation(reasoning, calls, schemas, None if use.is_parallel else 1, thought, header)
        markers = repr([astuple(form) for form in (reasoning, calls) if form])
        limit = self._budget(reasoning, thought, budget) if reasoning and budget and thought != "closed" else None
        return Turn(prompt, use, expected, self._tokenizer.special_ids_in(markers), limit)

    def _reasoning_settings(self, chat: Chat) -> tuple[dict[str, Any], int | None]:
        if not isinstance(chat.chat_template_kwargs, Mapping | None):
            validation.refuse("chat_template_kwargs", "a dict", chat.chat_template_kwargs)
        variables, budget = dict(chat.chat_template_kwargs or {}), chat.reasoning_budget
        if chat.reasoning_effort is not None:
            effort = validation.one_of("reasoning_effort", chat.reasoning_effort, _BUDGETS)
            # Templates know only three levels.
            variables["reasoning_effort"] = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}.get(
                effort, effort
            )
            if budget is None and (effort == "none" or "reasoning_effort" not in self._template.all_sources):
                budget = _BUDGETS[effort]
        if chat.reasoning_effort is not None or budget is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, budget != 0)
        return variables, budget

    def _render(self, messages: Sequence[Message], tools: Sequence[Message], variables: dict[str, Any]) -> str:
        form, reasoning = self._formats.tools or TOOL_FORMATS["hermes"], self._formats.reasoning
        if reasoning and reasoning.channels:
            messages = [_without_channels(message, reasoning) for message in messages]
        habits, is_own = self._template.tool_habits(), self._formats.is_templates_own
        shows_tools, shows_calls = is_own and habits.shows_tools, is_own and habits.shows_calls
        if not shows_calls and any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = with_calls_as_text(messages, form, keeps_results=shows_tools and habits.shows_results)
        if tools and shows_tools:
            variables = variables | {"tools": tools}
        elif tools:
            messages = with_tools(messages, tools, form)
        return self._template.render(messages, variables)

    def _budget(self, reasoning: ReasoningFormat, thought: str, tokens: int) -> ThinkingBudget:
        opening = reasoning.open.strip() if thought == "before" and reasoning.unopened == "answer" else ""
        closing_ids = self._tokenizer.encode(reasoning.close, add_special_tokens=False)
        return ThinkingBudget(tokens, opening.encode(), words(reasoning.close)[0].encode(), closing_ids)


def _find_thought(
    prompt: str, reasoning: ReasoningFormat, variables: Mapping[str, Any]
) -> tuple[Literal["before", "open", "closed"], str]:
    """Where the prompt leaves the model, and with channels its last message so far."""
    if channels := reasoning.channels:
        header = prompt.rpartition(channels.start)[2] if channels.start in prompt else ""
        if channels.body not in header or any(end in header for end in channels.ends):
            return "before", ""
        return "open" if reasoning.open in header else "closed", header
    opening, ending = reasoning.open.strip(), prompt.rstrip()
    if variables.get("continue_final_message"):
        return "open" if prompt.rfind(opening) > prompt.rfind(reasoning.close) else "closed", ""
    if ending.endswith(opening):
        return "open", ""
    is_off = any(variables.get(switch) is False for switch in _THINKING_SWITCHES)
    return "closed" if is_off or ending.endswith(reasoning.close) else "before", ""


def _without_channels(message: Message, reasoning: ReasoningFormat) -> Message:
    """Some clients send raw output back as content, which these templates refuse."""
    content, channels = message.get("content"), reasoning.channels
    if message["role"] != "assistant" or not isinstance(content, str) or not channels or channels.body not in content:
        return message
    pieces = Scanner(Expectation(reasoning=reasoning)).feed(content, is_last=True)
    thought, text = ("".join(piece.text for piece in pieces if piece.kind == kind) for kind in ("reasoning", "text"))
    return {**message, "content": text, **(dict.fromkeys(REASONING_KEYS, thought) if thought else {})}
