"""The grammar of a whole turn: reasoning, which is free, and then an answer or tool calls."""

from dataclasses import replace

from tokenmill.text.grammars.calls import Arguments
from tokenmill.text.grammars.lark import ANY_TEXT, Rules, Source, literal
from tokenmill.text.output.formats import ToolFormat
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
        if form and self._use.is_required:
            return rules.rule(self._calls(form, form.opening))
        # A bare JSON call could not be told from a JSON answer, so here it gets its optional marker.
        options = [self._calls(form, form.triggers[0] if "{" in form.leading else form.opening)] if form else []
        if channels:
            header = "" if channels.body in self._expected.header else literal(channels.answer)
            options.append(f"{header} {rules.rule(answer or ANY_TEXT)}")
        elif answer is not None:
            options.append(rules.rule(answer))
        elif form:
            options = self._text_or_calls(form, other_starts)
        return rules.rule(" | ".join(options))

    def _text_or_calls(self, form: ToolFormat, other_starts: tuple[str, ...]) -> list[str]:
        """The lexer never goes back, so free text must leave alone whatever another option starts with."""
        rules, lead = self._rules, form.opening + form.head
        openings = [lead[lead.find(mark) :].removesuffix(form.head) if form.head else mark for mark in form.leading]
        starts = [
            *other_starts,
            *(self._start(form, opening, tool) for opening in openings for tool in self._use.allowed),
        ]
        free = f"& ~(({' | '.join(map(literal, starts))}) {ANY_TEXT})" if starts else ""
        options = [rules.terminal(f"{ANY_TEXT} {free}"), *(self._calls(form, opening) for opening in openings)]
        for trigger in form.triggers:
            # A trigger that the usual form lacks stands in for its first marker.
            rest = lead.partition(trigger)[2] if trigger in lead else lead.removeprefix(form.triggers[0])
            reached = rules.rule(rules.terminal(f"({ANY_TEXT} {literal(trigger)}) {free}"), "[lazy]")
            options.append(f"{reached} {self._calls(form, rest, with_head=False)}")
        return options

    def _start(self, form: ToolFormat, opening: str, tool: Tool, *, with_head: bool = True) -> str:
        """A call up to its arguments, as one lexeme."""
        return opening + (form.head if with_head else "") + tool.name + ("" if form.numbers_calls else form.neck)

    def _calls(self, form: ToolFormat, opening: str, *, with_head: bool = True) -> str:
        def call(before: str, with_head: bool, address: str = "") -> str:
            starts = (
                literal(address.format(name=tool.name) + self._start(form, before, tool, with_head=with_head))
                for tool in self._use.allowed
            )
            return self._rules.rule(" | ".join(f"{start} {end}" for start, end in zip(starts, ends, strict=True)))

        ends = [self._rest_of_call(form, tool) for tool in self._use.allowed]
        more = f"{call(form.between, True)}*" if self._use.is_parallel and form.between is not None else ""
        return f"{call(opening, with_head, form.address)} {more} {literal(form.closing) if form.closing else ''}"

    def _rest_of_call(self, form: ToolFormat, tool: Tool) -> str:
        arguments = Arguments(self._rules, form, tool, follows_schema=self._follows_schemas or tool.is_strict)
        number = f"/:[0-9]{{1,4}}/ {literal(form.neck)}" if form.numbers_calls else ""
        return self._rules.rule(f"{number} {arguments.expression()} {literal(form.tail) if form.tail else ''}")
