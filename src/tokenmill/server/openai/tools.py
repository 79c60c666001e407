"""Reads the tools of a chat completion in each of their forms, and writes calls in the form that matches."""

from collections.abc import Iterator

from tokenmill.api.outputs import Delta
from tokenmill.engine.events import ToolCall
from tokenmill.server.functions import custom_input, custom_schema, function_tool, named_choice, report_skipped
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.json_encoding import Json


class ChatTools:
    """Turns custom tools and the older `functions` into function tools, and leaves function tools as they are."""

    def __init__(self, tools: object, tool_choice: object, functions: object, function_call: object) -> None:
        self.definitions: list[object] = []
        self.field_names: dict[str, str] = {}  # from each definition's path in errors to its path in the request
        self.custom_names: set[str] = set()
        self.is_legacy = bool(functions) and not tools  # the answer has one `function_call`
        for tool in JsonCursor("tools", [] if tools is None else tools).entries():
            self._add_tool(tool)
        for function in JsonCursor("functions", [] if functions is None else functions).entries():
            self._add({"type": "function", "function": function.object()}, function.field, function.field)
        if tool_choice is None and function_call is not None:
            tool_choice = function_call
            self.field_names["tool_choice"] = "function_call"
        self.choice = _choice(tool_choice)

    def _add_tool(self, tool: JsonCursor) -> None:
        tool_type = tool["type"].text("function")
        if tool["function"].value is not None or tool.value == {"type": "function"}:
            self._add(tool.value, tool.field, tool["function"].field)
        elif tool_type == "function":  # flat, as in Responses
            function = {key: value for key, value in tool.value.items() if key != "type"}
            self._add({"type": "function", "function": function}, tool.field, tool.field)
        elif tool_type == "custom":
            custom = tool.unwrap("custom")
            name = custom["name"].text()
            self.custom_names.add(name)
            definition = function_tool(name, custom["description"].text(""), custom_schema(custom))
            self._add(definition, tool.field, custom.field)
        else:
            report_skipped(tool_type)

    def _add(self, definition: object, field: str, function_field: str) -> None:
        path = f"tools[{len(self.definitions)}]"
        self.field_names |= {f"{path}.function": function_field, path: field}
        self.definitions.append(definition)


def _choice(choice: object) -> object:
    """Returns a choice in chat's usual spelling. What is not known is left for the check below the server."""
    match choice:
        case "any" | {"type": "any"}:
            return "required"
        case {"type": "auto" | "none" | "required" as mode}:
            return mode
        case {"custom": {"name": str(name)}} | {"name": str(name)}:
            return named_choice(name)
        case {"allowed_tools": {"mode": mode, "tools": list(tools)}} | {"mode": mode, "tools": list(tools)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(_choice, tools))}}
    return choice


class CallWriter:
    """Writes the calls of one choice."""

    def __init__(self, tools: ChatTools) -> None:
        self._tools = tools
        # A custom tool's text is known only once the arguments around it parse, so its call is held until it ends.
        self._held: list[ToolCall] = []

    def fields(self, delta: Delta) -> Json:
        """Returns what the delta's calls add to the message."""
        calls = list(self._calls(delta))
        if not calls:
            return {}
        if not self._tools.is_legacy:
            return {"tool_calls": calls}
        arguments = "".join(call["function"]["arguments"] for call in calls)
        return {"function_call": calls[0]["function"] | {"arguments": arguments}}

    def _calls(self, delta: Delta) -> Iterator[Json]:
        for call in delta.tool_calls:
            if call.name is not None:
                yield from self._release()
            if self._held or call.name in self._tools.custom_names:
                self._held.append(call)
            elif call.name is None:
                yield {"index": call.index, "function": {"arguments": call.arguments}}
            else:
                function = {"name": call.name, "arguments": call.arguments}
                yield {"index": call.index, "id": call.id, "type": "function", "function": function}
        if delta.finish_reason:
            yield from self._release()

    def _release(self) -> Iterator[Json]:
        pieces, self._held = self._held, []
        if pieces:
            custom = {"name": pieces[0].name, "input": custom_input("".join(piece.arguments for piece in pieces))}
            yield {"index": pieces[0].index, "id": pieces[0].id, "type": "custom", "custom": custom}
