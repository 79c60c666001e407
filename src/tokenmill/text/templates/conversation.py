"""Renders a conversation so that the template refuses none of it and loses none of it.

A traced copy is rendered first. If the template takes it whole, the prompt is that of transformers. If not, the
conversation gets the fewest repairs with which it does.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenmill.errors import InvalidInputError
from tokenmill.text.messages import Message
from tokenmill.text.output.formats import ToolFormat
from tokenmill.text.templates.chat_template import ChatTemplate
from tokenmill.text.templates.message_fitting import with_image_parts
from tokenmill.text.templates.repairs import REPAIRS, Repair, instructions_as_user, merge_neighbours
from tokenmill.text.templates.tool_fitting import Definition, fit_tools
from tokenmill.text.templates.tool_prompt import with_calls_as_text, with_documents, with_tools
from tokenmill.text.templates.tracers import Tracers

_QUESTION = {"role": "user", "content": "Hello"}


@dataclass(frozen=True)
class Conversation:
    """Holds normalized messages, and the tools that the template is to show."""

    messages: Sequence[Message]
    tools: Sequence[Definition]


Step = Callable[[Conversation], Conversation]


@dataclass(frozen=True)
class ConversationRenderer:
    """Renders conversations through one template, and repairs those that it would refuse or cut."""

    template: ChatTemplate
    call_format: ToolFormat  # in which calls are written where the template does not write them
    uses_template_tools: bool  # false if the template would ask for calls in a format that no parser reads
    image_marker: str | None = None
    image_part: Mapping[str, str] | None = None  # what the template gets for each image

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        """Fits the images, the tools and then the order of turns to the template, and renders the result."""
        if (documents := variables.get("documents")) and "documents" not in self.template.all_sources:
            conversation = replace(conversation, messages=with_documents(conversation.messages, documents))
        if self.image_part:
            conversation = _repaired(partial(with_image_parts, image_part=self.image_part), conversation)
        conversation = self._with_tools_fitted(conversation, variables)
        steps = [partial(_repaired, repair) for repair in REPAIRS] + self._fallback_steps()
        chosen = _fewest_steps(steps, self._fault_counter(conversation, variables))
        try:
            return self._render(_apply(chosen, conversation), variables)
        except InvalidInputError as refusal:  # the tracers can hide a fault, such as empty arguments
            try:
                return self._render(_apply(steps, conversation), variables)
            except InvalidInputError:
                raise refusal from None

    def _with_tools_fitted(self, conversation: Conversation, variables: Mapping[str, Any]) -> Conversation:
        """Rewrites tools and calls that the template cannot show, as simpler schemas or as text."""
        caps = self.template.tool_capabilities()
        shows_tools = self.uses_template_tools and caps.shows_tools
        if not (self.uses_template_tools and caps.shows_calls):
            conversation = self._calls_as_text(conversation, keeps_results=shows_tools and caps.shows_results)
        if not conversation.tools:
            return conversation
        asking = {**variables, "continue_final_message": None, "add_generation_prompt": True}

        def render_tools(tools: list[Definition]) -> str:
            return self._render(Conversation([_QUESTION], tools), asking)

        tools = fit_tools(conversation.tools, render_tools) if shows_tools else None
        return replace(conversation, tools=tools) if tools else self._tools_as_text(conversation)

    def _fallback_steps(self) -> list[Step]:
        """Returns the steps that write calls, results and tools into the messages, in place of the template."""
        return [
            partial(self._calls_as_text, keeps_results=True),
            partial(self._calls_as_text, keeps_results=False),
            partial(_repaired, merge_neighbours),
            self._tools_as_text,
            partial(_repaired, instructions_as_user),
        ]

    def _calls_as_text(self, conversation: Conversation, *, keeps_results: bool) -> Conversation:
        messages = with_calls_as_text(conversation.messages, self.call_format, keeps_results=keeps_results)
        return replace(conversation, messages=messages)

    def _tools_as_text(self, conversation: Conversation) -> Conversation:
        if not conversation.tools:
            return conversation
        return Conversation(with_tools(conversation.messages, conversation.tools, self.call_format), [])

    def _fault_counter(self, conversation: Conversation, variables: Mapping[str, Any]) -> Callable[[list[Step]], float]:
        """Returns a function that counts the texts and images which the template loses after some steps."""
        tracers = Tracers()
        traced = _traced(conversation, tracers)
        marker = self.image_marker
        num_images = repr(conversation.messages).count(marker) if marker else 0
        last: tuple[Conversation, float] | None = None

        def count_faults(steps: list[Step]) -> float:
            nonlocal last
            changed = _apply(steps, traced)
            if last is None or changed != last[0]:  # most steps find nothing to change
                try:
                    prompt = self._render(changed, variables)
                    misplaced_images = abs(prompt.count(marker) - num_images) if marker else 0
                    last = changed, len(tracers.missing_from(prompt)) + misplaced_images
                except InvalidInputError:
                    last = changed, math.inf
            return last[1]

        return count_faults

    def _render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        tools = {"tools": conversation.tools} if conversation.tools else {}
        return self.template.render(conversation.messages, {**variables, **tools})


def _fewest_steps(steps: list[Step], count_faults: Callable[[list[Step]], float]) -> list[Step]:
    """Adds steps in order until no fault is left, and then drops each that turns out not to be needed."""
    chosen: list[Step] = []
    fewest_faults = count_faults(chosen)
    for end in range(1, len(steps) + 1):
        if not fewest_faults:
            break
        if (faults := count_faults(steps[:end])) < fewest_faults:
            chosen, fewest_faults = steps[:end], faults
    for step in reversed(chosen[:-1]):
        others = [other for other in chosen if other is not step]
        if count_faults(others) <= fewest_faults:
            chosen = others
    return chosen


def _apply(steps: list[Step], conversation: Conversation) -> Conversation:
    for step in steps:
        conversation = step(conversation)
    return conversation


def _repaired(repair: Repair, conversation: Conversation) -> Conversation:
    return replace(conversation, messages=repair(conversation.messages))


def _traced(conversation: Conversation, tracers: Tracers) -> Conversation:
    """Returns a copy with a tracer in each text, in each call, and in the first tool."""

    def traced_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments = call["function"]["arguments"]
        arguments = arguments + tracers.new() if isinstance(arguments, str) else arguments | {"tracer": tracers.new()}
        return {**call, "function": call["function"] | {"arguments": arguments}}

    def traced_part(part: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**part, "text": tracers.added_to(part["text"])} if part["type"] == "text" else part

    def traced_message(original: Message) -> Message:
        message = dict(original)
        if isinstance(content := message.get("content"), str):
            message["content"] = tracers.added_to(content)
        elif content:
            message["content"] = [traced_part(part) for part in content]
        if "tool_calls" in message:
            message["tool_calls"] = [traced_call(call) for call in message["tool_calls"]]
        return message

    tools = list(conversation.tools)
    if tools:
        function = tools[0]["function"]
        tools[0] = tools[0] | {"function": function | {"name": function["name"] + tracers.new()}}
    return Conversation([traced_message(message) for message in conversation.messages], tools)
