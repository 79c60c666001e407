"""Reads a response format, as OpenAI, Anthropic, llama.cpp, vLLM and OVMS spell it."""

from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.structural_tags import TAG_TYPES, grammar_of_tag, pattern_of, schema_of

_TYPES = ("text", "json_object", *TAG_TYPES)


def format_names(field: str, schema_field: str) -> dict[str, str]:
    """Maps the parts of `structured_outputs`, which errors from below the server name, to the request's fields."""
    others = ("structured_outputs.regex", "structured_outputs.grammar", "structured_outputs")
    names = {"structured_outputs.json": schema_field, "structured_outputs.choice": f"{field}.elements"}
    return names | dict.fromkeys(others, field)


def read_response_format(field: str, value: object) -> StructuredOutputsParams | None:
    """Returns the simplest constraint that says the same, since an OpenVINO IR model cannot follow Lark."""
    root = JsonCursor(field, value)
    if value is None or not root.object():
        return None
    format_type = root["type"].value
    if format_type not in _TYPES:
        root.refuse(f"of one of the types {', '.join(_TYPES)}")
    match format_type:
        case "text":
            return None
        case "json_object" | "json_schema":
            schema = schema_of(root)
            if schema is None or (schema == {} and format_type == "json_object"):
                return StructuredOutputsParams(json_object=True)
            return StructuredOutputsParams(json=schema)
        case "regex":
            return StructuredOutputsParams(regex=pattern_of(root).text())
        case "grammar":
            return StructuredOutputsParams(grammar=root["grammar"].text())
        case "structural_tag" if root["format"].value is not None:
            return read_response_format(root["format"].field, root["format"].value)
    options = list(root["elements"].entries()) if format_type == "or" else [root]
    if options and all(option["type"].value == "const_string" for option in options):
        return StructuredOutputsParams(choice=[option["value"].text() for option in options])
    return StructuredOutputsParams(grammar=grammar_of_tag(root))
