"""Writes a turn's grammar as structural tags. OpenVINO takes no mask from us, so its own grammar engine enforces it."""

import json
from typing import Any, NoReturn

from tokenmill.errors import InvalidInputError
from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.text.grammars.gbnf import is_gbnf
from tokenmill.text.output.formats import ID, Expectation, ToolFormat
from tokenmill.text.tools import ToolUse

Tag = dict[str, Any]
_GAP = {"type": "regex", "pattern": r"\n{0,2}"}


def turn_tags(structured: StructuredOutputsParams | None, expected: Expectation, use: ToolUse) -> str:
    reasoning, call_format = expected.reasoning, expected.calls
    if reasoning and reasoning.channels:
        _refuse("structured_outputs" if structured else "tools", "cannot be enforced in this model's channels")
    if call_format and (call_format.arguments or call_format.numbers_calls):
        _refuse("tools", "cannot be enforced in this model's format")
    if call_format and not (structured or use.is_required):
        return _serialize(_text_or_calls(call_format, use))
    options = [_sequence(call_format.address, _framed_calls(call_format, use))] if call_format else []
    turn = _either(*options, *([_answer(structured)] if structured and not use.is_required else []))
    if reasoning and expected.thought != "closed":
        is_open = expected.thought == "open" or reasoning.unopened == "reasoning"
        thought = _sequence(_tag("" if is_open else reasoning.open, {"type": "any_text"}, reasoning.close), _GAP, turn)
        turn = thought if is_open else _either(thought, turn)
    return _serialize(turn)


def _answer(structured: StructuredOutputsParams) -> Tag:
    if structured.choice is not None:
        return _either(*map(_sequence, structured.choice))
    if structured.regex is not None:
        return {"type": "regex", "pattern": structured.regex}
    if structured.grammar is not None:
        if not is_gbnf(grammar := structured.grammar.removeprefix("\ufeff")):
            _refuse("structured_outputs.grammar", "must be GBNF")
        return {"type": "grammar", "grammar": grammar}
    schema = {"type": "object"} if structured.json_object else structured.json
    return _json(json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema)


def _calls(call_format: ToolFormat, use: ToolUse) -> Tag:
    schemas = {tool.name: _json({**tool.schema, "type": "object"}) for tool in use.allowed}
    head = call_format.head.replace(ID, "0")  # a call gets an id of ours, so the model's may repeat
    return {
        "type": "tags_with_separator",
        "tags": [_tag(head + name + call_format.neck, schema, call_format.tail) for name, schema in schemas.items()],
        "separator": call_format.between or "",
        "at_least_one": True,
        "stop_after_first": not use.is_parallel or call_format.between is None,
    }


def _framed_calls(call_format: ToolFormat, use: ToolUse) -> Tag:
    """Wraps the calls in their opening and closing markers.

    A list has no end of its own, so text can follow only a tag.
    """
    calls = _calls(call_format, use)
    if call_format.closing:
        return _tag(call_format.opening, calls, call_format.closing)
    return _sequence(call_format.opening, calls)


def _text_or_calls(call_format: ToolFormat, use: ToolUse) -> Tag:
    lead = call_format.opening or call_format.head
    singles = [call | {"begin": call_format.opening + call["begin"]} for call in _calls(call_format, use)["tags"]]
    return {
        "type": "triggered_tags",
        "triggers": [next(filter(lead.startswith, call_format.triggers), lead)],
        "tags": [_framed_calls(call_format, use)] if call_format.closing else singles,
        "stop_after_first": not use.is_parallel,
    }


def _json(schema: object) -> Tag:
    return {"type": "json_schema", "json_schema": schema}


def _tag(begin: str, content: Tag, end: str) -> Tag:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(*parts: Tag | str) -> Tag:
    elements = [{"type": "const_string", "value": part} if isinstance(part, str) else part for part in parts if part]
    return {"type": "sequence", "elements": elements} if elements else {"type": "regex", "pattern": ""}


def _either(*options: Tag) -> Tag:
    return {"type": "or", "elements": options}


def _serialize(turn: Tag) -> str:
    return json.dumps({"type": "structural_tag", "format": turn}, ensure_ascii=False, default=dict)


def _refuse(field: str, problem: str) -> NoReturn:
    raise InvalidInputError(field, f"{problem} with an OpenVINO IR model", "run the model's safetensors")
