"""A request's structured output, as an expression of llguidance's Lark."""

import json

from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.text.grammars.lark import literal, regex


def json_expression(field: str, schema: object) -> str:
    return "%json " + json.dumps(schema)


def answer_expression(structured: StructuredOutputsParams) -> str:
    if structured.choice is not None:
        return " | ".join(map(literal, structured.choice))
    if structured.regex is not None:
        return regex(structured.regex)
    if structured.grammar is not None:
        return f"%lark {{\n{structured.grammar}\n}}"
    return json_expression("structured_outputs.json", {"type": "object"} if structured.json_object else structured.json)
