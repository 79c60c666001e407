"""The grammar of a whole turn: reasoning, which is free, and then an answer or tool calls."""

from dataclasses import replace

from tokenmill.text.grammars.calls import Arguments
from tokenmill.text.grammars.lark import ANY_TEXT, Rules, Source, literal
from tokenmill.text.output.formats import ID, ID_PATTERN, NAME, ToolFormat, split_placeholders, words
from tokenmill.text.output.scanner import Expectation
from tokenmill.text.tools import Tool, ToolUse

_GAP = r"/\n{0,2}/"  # between the reasoning and what follows


def turn_grammar(expected: Expectation, use: ToolUse, answer: Source | None, *, guides_all: bool) -> Source | None:
    """`answer` is a structured output's expression. The result is None where the model may write anything."""
    is_narrowed = len(use.allowed) < len(use.definitions)  # the prompt shows tools that must not be called
    is_guided = guides_all or is_narrowed or any(tool.is_strict for tool in use.allowed)
    if answer is None and not (expected.calls and (use.is_required or is_guided)):
        return None
    turn = _Turn(expected, use, guides_all or use.is_required)
    return replace(answer, lark=turn.grammar(answer.lark)) if answer else Source(turn.grammar(None), limits_digits=True)


class _Turn:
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
        rules, form, reasoning = self._rules, self._expected.calls, self._expected.reasoning
        channels = reasoning.channels if reasoning else None
        answer_open, answer_close = (reasoning.answer_open, reasoning.answer_close) if reasoning else ("", "")
        options = []
        if form:
            # A bare JSON call could not be told from a JSON answer, so beside one it gets its optional marker.
            is_bare = not form.opening and "{" in form.leading and not self._use.is_required
            opening = form.triggers[0] if is_bare else form.address + form.opening
            empty_answer = _optional(answer_open) + _optional("".join(words(answer_close)[:1]))
            options.append(empty_answer + self._calls(form, opening))
        if form and self._use.is_required:
            return rules.rule(options[0])
        if channels:
            header = "" if channels.body in self._expected.header else literal(channels.answer)
            options.append(f"{header} {rules.rule(answer or ANY_TEXT)}")
        elif answer is not None:
            options.append(f"{_optional(answer_open)}{rules.rule(answer)} {_optional(answer_close)}")
        elif form:
            options = self._text_or_calls(form, other_starts)
        return rules.rule(" | ".join(options))

    def _text_or_calls(self, form: ToolFormat, other_starts: tuple[str, ...]) -> list[str]:
        """The lexer never goes back, so free text must leave alone whatever another option starts with."""
        rules, lead = self._rules, form.opening + form.head
        openings = [lead[lead.find(mark) :].removesuffix(form.head) if form.head else mark for mark in form.leading]
        starts = [
            *map(literal, other_starts),
            *(self._start(form, opening + form.head, tool) for opening in openings for tool in self._use.allowed),
        ]
        free = f"& ~(({' | '.join(starts)}) {ANY_TEXT})" if starts else ""
        options = [rules.terminal(f"{ANY_TEXT} {free}"), *(self._calls(form, opening) for opening in openings)]
        for trigger in form.triggers:
            # A trigger that the usual form lacks stands in for its first marker.
            rest = lead.partition(trigger)[2] if trigger in lead else lead.removeprefix(form.triggers[0])
            reached = rules.rule(rules.terminal(f"({ANY_TEXT} {literal(trigger)}) {free}"), "[lazy]")
            options.append(f"{reached} {self._calls(form, rest, with_head=False)}")
        return options

    def _start(self, form: ToolFormat, before: str, tool: Tool) -> str:
        """Returns one lexeme for a call up to its arguments. `before` is the framing before the tool's name."""
        framing = before + NAME + ("" if form.numbers_calls else form.neck)
        spellings = {ID: f"/{ID_PATTERN}/", NAME: literal(tool.name)}
        parts = [spellings.get(part, literal(part)) for part in split_placeholders(framing)]
        return self._rules.terminal(" ".join(parts))

    def _calls(self, form: ToolFormat, opening: str, *, with_head: bool = True) -> str:
        ends = [self._rest_of_call(form, tool) for tool in self._use.allowed]

        def call(before: str) -> str:
            starts = (self._start(form, before, tool) for tool in self._use.allowed)
            return self._rules.rule(" | ".join(f"{start} {end}" for start, end in zip(starts, ends, strict=True)))

        first = call(opening + form.head if with_head else opening)
        more = f"{call(form.between + form.head)}*" if self._use.is_parallel and form.between is not None else ""
        return f"{first} {more} {literal(form.closing) if form.closing else ''}"

    def _rest_of_call(self, form: ToolFormat, tool: Tool) -> str:
        arguments = Arguments(self._rules, form, tool, follows_schema=self._follows_schemas or tool.is_strict)
        number = f"/:[0-9]{{1,4}}/ {literal(form.neck)}" if form.numbers_calls else ""
        return self._rules.rule(f"{number} {arguments.expression()} {literal(form.tail) if form.tail else ''}")


def _optional(text: str) -> str:
    return f"{literal(text)}? " if text else ""
