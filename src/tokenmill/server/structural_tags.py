"""Writes XGrammar's structural tags, which OVMS and vLLM take as response formats, as a Lark grammar."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tokenmill.errors import InvalidInputError
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.text.grammars.gbnf_to_lark import gbnf_to_lark
from tokenmill.text.grammars.lark import ANY_TEXT, Rules, literal, regex
from tokenmill.text.grammars.patterns import whole_regex

TAG_TYPES = (
    *("json_schema", "regex", "grammar", "const_string", "any_text", "or", "sequence"),
    *("tag", "triggered_tags", "tags_with_separator", "structural_tag"),
)
_MAX_PAIRS = 2**16
_SOME_TEXT = "/(?s:.+)/"
_WRAPPER_KEYS = {"name", "description", "strict", "schema"}  # OpenAI's object around a schema has these


class _Symbol(NamedTuple):
    lark: str
    is_terminal: bool = True


def grammar_of_tag(tag: JsonCursor) -> str:
    writer = _GrammarWriter()
    return writer.rules.grammar(writer.symbol(tag).lark)


def schema_of(spec: JsonCursor) -> Any:
    """Returns the schema, if any: beside the type, in OpenAI's wrapper, or in place of that wrapper."""
    wrapper = spec["json_schema"].value
    if wrapper is None:
        return spec["value"].value if spec["schema"].value is None else spec["schema"].value
    if isinstance(wrapper, dict) and ("schema" in wrapper or wrapper.keys() <= _WRAPPER_KEYS):
        return spec["schema"].value if wrapper.get("schema") is None else wrapper["schema"]
    return wrapper


def pattern_of(spec: JsonCursor) -> JsonCursor:
    return next((spec[key] for key in ("regex", "value") if spec[key].value is not None), spec["pattern"])


class _GrammarWriter:
    """Builds the grammar. The lexer is greedy and never backtracks, so adjacent regexes become one terminal."""

    def __init__(self) -> None:
        self.rules = Rules()

    def symbol(self, tag: JsonCursor) -> _Symbol:
        for key, neutral in (("excludes", []), ("style", "json")):
            if tag[key].value not in (None, neutral):
                raise InvalidInputError(tag[key].field, "is not supported here", "leave it out")
        match tag["type"].one_of(TAG_TYPES):
            case "const_string":
                return _text(tag["value"].text())
            case "any_text":
                return _Symbol(ANY_TEXT)
            case "regex":
                pattern = pattern_of(tag)
                return _Symbol(regex(whole_regex(pattern.field, pattern.text(), is_searched=False)))
            case "json_schema":
                schema = schema_of(tag)
                return self._rule("%json " + json.dumps({} if schema is None else schema))
            case "grammar":
                return self._rule(f"%lark {{\n{gbnf_to_lark(tag['grammar'].field, tag['grammar'].text())}\n}}")
            case "or":
                return self._either(map(self.symbol, _members(tag["elements"])))
            case "sequence":
                return self._elements(_members(tag["elements"]))
            case "tag":
                return self._tag(tag)
            case "tags_with_separator":
                return self._separated(tag)
            case "triggered_tags":
                return self._triggered(tag, _members(tag["tags"]))
        if tag["format"].value is not None:
            return self.symbol(tag["format"])
        return self._triggered(tag, _members(tag["structures"]))  # the older form, whose tags each have a schema

    def _rule(self, expression: str) -> _Symbol:
        return _Symbol(self.rules.rule(expression), is_terminal=False)

    def _named(self, expression: str, parts: Sequence[_Symbol]) -> _Symbol:
        if all(part.is_terminal for part in parts):
            return _Symbol(self.rules.terminal(expression))
        return self._rule(expression)

    def _either(self, options: Iterable[_Symbol]) -> _Symbol:
        options = list(options)
        return self._named(" | ".join(option.lark for option in options), options)

    def _series(self, *parts: _Symbol) -> _Symbol:
        runs = [list(run) for _, run in groupby(parts, lambda part: part.is_terminal)]
        joined = [self._named(" ".join(part.lark for part in run), run) for run in runs]
        return self._named(" ".join(part.lark for part in joined), joined)

    def _elements(self, elements: Sequence[JsonCursor]) -> _Symbol:
        parts = [self.symbol(element) for element in elements]
        first_free = next((index for index, part in enumerate(parts) if part.lark == ANY_TEXT), len(parts))
        if not all(part.is_terminal for part in parts[first_free:]):
            cause = "is any_text before a schema or a grammar, so its end cannot be told"
            raise InvalidInputError(elements[first_free].field, cause, "put it in a tag with an end")
        return self._series(*parts)

    def _through(self, marker: _Symbol, all_markers: _Symbol) -> _Symbol:
        """Returns any text that ends with `marker` and has none of `all_markers` before that."""
        earlier = f"{ANY_TEXT} {all_markers.lark} {_SOME_TEXT}"
        return _Symbol(self.rules.terminal(f"({ANY_TEXT} {marker.lark}) & ~({earlier})"))

    def _tag(self, tag: JsonCursor, trigger: str = "") -> _Symbol:
        """Returns a tag's begin, content and end, less the `trigger` that has already been written."""
        begin = _text(tag["begin"].text().removeprefix(trigger))
        ends = _members(tag["end"]) if isinstance(tag["end"].value, list) else [tag["end"]]
        endings = [ending.text() for ending in ends]
        end = self._either(map(_text, endings))
        if tag["content"].value is None and tag["schema"].value is not None:
            content = self._rule("%json " + json.dumps(tag["schema"].value))
        else:
            content = self.symbol(tag["content"])
        if content.lark == ANY_TEXT and all(endings):
            return self._series(begin, self._through(end, end))
        return self._series(begin, content, end)

    def _separated(self, spec: JsonCursor) -> _Symbol:
        tags = self._either(map(self._tag, _members(spec["tags"])))
        if not spec["stop_after_first"].flag():
            following = self._series(_text(spec["separator"].text()), tags)
            tags = self._series(tags, self._named(f"{following.lark}*", [following]))
        return tags if spec["at_least_one"].flag() else self._named(f"{tags.lark}?", [tags])

    def _triggered(self, spec: JsonCursor, tags: Sequence[JsonCursor]) -> _Symbol:
        """Returns free text in which each trigger must go on as one of the tags that begin with it."""
        triggers = [trigger.text() or trigger.refuse("text") for trigger in _members(spec["triggers"])]
        if len(triggers) * len(tags) > _MAX_PAIRS:
            raise InvalidInputError(spec.field, f"has over {_MAX_PAIRS} triggers times tags", "send fewer")
        any_trigger = self._either(map(_text, triggers))
        by_trigger: dict[str, list[JsonCursor]] = {}
        for tag in tags:
            trigger = next(filter(tag["begin"].text().startswith, triggers), None)
            by_trigger.setdefault(trigger or tag["begin"].refuse("text that starts with a trigger"), []).append(tag)
        options = []
        for trigger, members in by_trigger.items():
            rest = self._either(self._tag(tag, trigger) for tag in members)
            options.append(f"{self._through(_text(trigger), any_trigger).lark} {rest.lark}")
        text_and_tag = self.rules.rule(" | ".join(options))
        text = self.rules.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {any_trigger.lark} {ANY_TEXT})")
        stops = spec["stop_after_first"].flag()
        if spec["at_least_one"].flag():  # as in XGrammar, the answer then starts with a tag
            first = self._either(map(self._tag, tags))
            return first if stops else self._rule(f"{first.lark} {text_and_tag}* {text}")
        return self._rule(f"{text_and_tag} | {text}" if stops else f"{text_and_tag}* {text}")


def _text(text: str) -> _Symbol:
    return _Symbol(literal(text))


def _members(array: JsonCursor) -> list[JsonCursor]:
    return list(array.entries()) or array.refuse("a list of at least one")
