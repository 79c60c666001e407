"""Reads the tools of a request, and the changes to them in its history."""

import json

from tokenmill.server.functions import FunctionTools, report_skipped
from tokenmill.server.json_cursor import JsonCursor


class MessageTools(FunctionTools):
    def __init__(self, tools: JsonCursor) -> None:
        super().__init__()
        for tool in tools.entries():
            self._add_tool(tool, replaces=False)

    def change(self, block: JsonCursor) -> None:
        """Follows a tool_addition or tool_removal block. An MCP server's tools were never offered."""
        tool = block["tool"]
        if tool["type"].value == "tool_definition":
            self._add_tool(tool["definition"], replaces=True)
        elif tool["type"].value == "tool_reference":
            if block["type"].value == "tool_removal":
                self.withdrawn.add(tool["name"].text())
            else:
                self.withdrawn.discard(tool["name"].text())

    def _add_tool(self, tool: JsonCursor, *, replaces: bool) -> None:
        tool_type = tool["type"].text("custom")
        if tool_type == "function" and tool["input_schema"].value is None:
            tool["type"].refuse("custom or left out, with the name and input_schema beside it")
        if tool_type not in ("custom", "function"):
            report_skipped(tool_type)
            return
        description = tool["description"].text("")
        if examples := tool["input_examples"].value:
            description = f"{description}\n\nExamples of input: {json.dumps(examples, ensure_ascii=False)}".lstrip()
        tool["input_schema"].object()  # raises if it is missing
        self.add(tool, tool["name"].text(), description, tool["input_schema"], replaces=replaces)
