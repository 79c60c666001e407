"""Builds the grammar of a whole turn: free reasoning, and then an answer or tool calls."""

from dataclasses import replace

from tokenmill.text.grammars.calls import Arguments
from tokenmill.text.grammars.lark import ANY_TEXT, Rules, Source, literal
from tokenmill.text.output.formats import ID, ID_PATTERN, NAME, Expectation, ToolFormat, split_placeholders, words
from tokenmill.text.tools import Tool, ToolUse

_GAP = r"/\n{0,2}/"  # between the reasoning and what follows


def turn_grammar(expected: Expectation, use: ToolUse, answer: Source | None, *, guides_all: bool) -> Source | None:
    """Returns a turn's grammar, or None if the model may write anything. `answer` is a structured output."""
    is_narrowed = len(use.allowed) < len(use.definitions)  # the prompt shows tools that must not be called
    is_guided = guides_all or is_narrowed or any(tool.is_strict for tool in use.allowed)
    if answer is None and not (expected.calls and (use.is_required or is_guided)):
        return None
    turn = _Turn(expected, use, guides_all or use.is_required)
    return replace(answer, lark=turn.grammar(answer.lark)) if answer else Source(turn.grammar(None), limits_digits=True)


class _Turn:
    """Collects the rules of one turn's grammar."""

    def __init__(self, expected: Expectation, use: ToolUse, follows_schemas: bool) -> None:
        self._expected = expected
        self._use = use
        self._follows_schemas = follows_schemas
        self._rules = Rules()

    def grammar(self, answer: str | None) -> str:
        rules, reasoning, thought = self._rules, self._expected.reasoning, self._expected.thought
        if reasoning is None or thought == "closed":
            return rules.grammar(self._after_thought(answer, ()))
        gap = "" if reasoning.channels else _GAP
        rest = f"{rules.through(literal(reasoning.close))} {gap} {self._after_thought(answer, ())}"
        if thought == "open" or reasoning.unopened == "reasoning":
            return rules.grammar(rest)
        return rules.grammar(f"{literal(reasoning.open)} {rest} | {self._after_thought(answer, (reasoning.open,))}")

    def _after_thought(self, answer: str | None, other_starts: tuple[str, ...]) -> str:
        """Returns the rule for what follows the reasoning. Free text must not begin as one of `other_starts`."""
        rules, tool_format, reasoning = self._rules, self._expected.calls, self._expected.reasoning
        channels = reasoning.channels if reasoning else None
        answer_open, answer_close = (reasoning.answer_open, reasoning.answer_close) if reasoning else ("", "")
        options = []
        if tool_format:
            # A bare JSON call could not be told from a JSON answer, so beside one it gets its optional marker.
            is_bare = not tool_format.opening and "{" in tool_format.leading and not self._use.is_required
            opening = tool_format.triggers[0] if is_bare else tool_format.address + tool_format.opening
            empty_answer = _optional(answer_open) + _optional("".join(words(answer_close)[:1]))
            options.append(empty_answer + self._calls(tool_format, opening))
            if self._use.is_required:
                return rules.rule(options[0])
        if channels:
            header = "" if channels.body in self._expected.header else literal(channels.answer)
            options.append(f"{header} {rules.rule(answer or ANY_TEXT)}")
        elif answer is not None:
            options.append(f"{_optional(answer_open)}{rules.rule(answer)} {_optional(answer_close)}")
        elif tool_format:
            options = self._text_or_calls(tool_format, other_starts)
        return rules.rule(" | ".join(options))

    def _text_or_calls(self, tool_format: ToolFormat, other_starts: tuple[str, ...]) -> list[str]:
        """Returns the alternatives of free text and calls.

        The lexer never backtracks, so free text must exclude whatever another alternative starts with.
        """
        rules, head, lead = self._rules, tool_format.head, tool_format.opening + tool_format.head
        openings = [lead[lead.find(mark) :].removesuffix(head) if head else mark for mark in tool_format.leading]
        starts = [
            *map(literal, other_starts),
            *(self._start(tool_format, opening + head, tool) for opening in openings for tool in self._use.allowed),
        ]
        free = f"& ~(({' | '.join(starts)}) {ANY_TEXT})" if starts else ""
        options = [rules.terminal(f"{ANY_TEXT} {free}"), *(self._calls(tool_format, opening) for opening in openings)]
        for trigger in tool_format.triggers:
            # A trigger that the usual form lacks stands in for its first marker.
            rest = lead.partition(trigger)[2] if trigger in lead else lead.removeprefix(tool_format.triggers[0])
            reached = rules.rule(rules.terminal(f"({ANY_TEXT} {literal(trigger)}) {free}"), "[lazy]")
            options.append(f"{reached} {self._calls(tool_format, rest, with_head=False)}")
        return options

    def _start(self, tool_format: ToolFormat, before: str, tool: Tool) -> str:
        """Returns one lexeme for a call up to its arguments. `before` is the framing before the tool's name."""
        framing = before + NAME + ("" if tool_format.numbers_calls else tool_format.neck)
        spellings = {ID: f"/{ID_PATTERN}/", NAME: literal(tool.name)}
        parts = [spellings.get(part, literal(part)) for part in split_placeholders(framing)]
        return self._rules.terminal(" ".join(parts))

    def _calls(self, tool_format: ToolFormat, opening: str, *, with_head: bool = True) -> str:
        ends = [self._rest_of_call(tool_format, tool) for tool in self._use.allowed]

        def call(before: str) -> str:
            starts = (self._start(tool_format, before, tool) for tool in self._use.allowed)
            return self._rules.rule(" | ".join(f"{start} {end}" for start, end in zip(starts, ends, strict=True)))

        first = call(opening + tool_format.head if with_head else opening)
        between = tool_format.between if self._use.is_parallel else None
        more = "" if between is None else f"{call(between + tool_format.head)}*"
        return f"{first} {more} {literal(tool_format.closing) if tool_format.closing else ''}"

    def _rest_of_call(self, tool_format: ToolFormat, tool: Tool) -> str:
        arguments = Arguments(self._rules, tool_format, tool, follows_schema=self._follows_schemas or tool.is_strict)
        number = f"/:[0-9]{{1,4}}/ {literal(tool_format.neck)}" if tool_format.numbers_calls else ""
        tail = literal(tool_format.tail) if tool_format.tail else ""
        return self._rules.rule(f"{number} {arguments.expression()} {tail}")


def _optional(text: str) -> str:
    return f"{literal(text)}? " if text else ""
