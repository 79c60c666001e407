"""Ways to rewrite a history that the APIs allow into one that a stricter template takes. None loses any text."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from tokenmill.text.messages import INSTRUCTION_ROLES, REASONING_KEYS, Message, text_of, text_part

Repair = Callable[[Sequence[Message]], list[Message]]

# What stands in for a turn that a template demands and the history lacks.
_OPENING = "(The conversation begins.)"
_ACKNOWLEDGEMENT = "(I have the result.)"
_NO_RESULT = "(No result was given.)"


def link_results(messages: Sequence[Message]) -> list[Message]:
    """Gives each call an id, and each result its call's id and name. One that answers no call becomes the user's."""
    linked: list[Message] = []
    unanswered: dict[str, str] = {}
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            if call_id not in unanswered:
                call_id = next(iter(unanswered), None)
            if call_id is None:
                message = result_as_user_turn(message)
            else:
                message = {"name": unanswered.pop(call_id), **message, "tool_call_id": call_id}
        elif "tool_calls" in message:
            calls = [{"id": f"call{index}_{place}"} | call for place, call in enumerate(message["tool_calls"])]
            if not (linked and "tool_calls" in linked[-1]):
                unanswered = {}
            unanswered |= {call["id"]: call["function"]["name"] for call in calls}
            message = {**message, "tool_calls": calls}
        linked.append(message)
    return linked


def merge_neighbours(messages: Sequence[Message]) -> list[Message]:
    """Makes one turn of neighbouring turns of the user's, or of the assistant's."""
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        turns = list(group)
        merged += [_merged(turns)] if role in ("user", "assistant") and len(turns) > 1 else turns
    return merged


def start_with_user(messages: Sequence[Message]) -> list[Message]:
    """Puts a turn of the user's after the opening instructions, if something else or nothing comes there."""
    start = next((i for i, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES), len(messages))
    if start < len(messages) and messages[start]["role"] == "user":
        return list(messages)
    return [*messages[:start], {"role": "user", "content": _OPENING}, *messages[start:]]


def fill_empty_turns(messages: Sequence[Message]) -> list[Message]:
    """Gives text to each earlier turn that has neither text nor calls."""
    *earlier, last = messages
    return [*({**m, "content": "(Empty.)"} if not (_text(m) or "tool_calls" in m) else m for m in earlier), last]


def fill_reasoning(messages: Sequence[Message]) -> list[Message]:
    """Gives empty reasoning to each turn of the assistant's that has none."""
    return [{**dict.fromkeys(REASONING_KEYS, ""), **m} if m["role"] == "assistant" else m for m in messages]


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Makes a turn of each call, and puts its result right after it."""
    turns: list[Message] = []
    for message, results in _with_results(messages):
        if "tool_calls" not in message:
            turns += [message, *results]
            continue
        places = {result.get("tool_call_id"): place for place, result in enumerate(results)}
        unplaced = dict(enumerate(results))
        for place, call in enumerate(message["tool_calls"]):
            turns.append({**(message if place == 0 else {"role": "assistant"}), "tool_calls": [call]})
            missing = {"role": "tool", "tool_call_id": call.get("id", ""), "name": call["function"]["name"]}
            turns.append(unplaced.pop(places.get(call.get("id"), -1), missing | {"content": _NO_RESULT}))
        turns += unplaced.values()
    return turns


def answer_before_user(messages: Sequence[Message]) -> list[Message]:
    """Puts a turn of the assistant's between a call's results and the user's next turn."""
    turns: list[Message] = []
    awaits_answer = False
    for message in messages:
        if message["role"] == "user" and awaits_answer:
            turns.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        if message["role"] not in INSTRUCTION_ROLES:
            awaits_answer = message["role"] == "tool" or "tool_calls" in message
        turns.append(message)
    return turns


def text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """Makes a turn of the text that stands beside calls."""
    turns: list[Message] = []
    for message in messages:
        if "tool_calls" in message and _text(message):
            turns += [{"role": "assistant", "content": message["content"]}, _without(message, "content")]
        else:
            turns.append(message)
    return turns


def text_into_results(messages: Sequence[Message]) -> list[Message]:
    """Quotes the text that leads up to calls in their first result, where it can be neither beside nor before them."""
    turns: list[Message] = []
    for message, results in _with_results(merge_neighbours(messages)):
        if "tool_calls" in message and results and _text(message):
            quoted = f"(Before this call, you said: {_text(message)})\n{_text(results[0])}"
            turns += [_without(message, "content"), {**results[0], "content": quoted}, *results[1:]]
        else:
            turns += [message, *results]
    return turns


def instructions_as_user(messages: Sequence[Message]) -> list[Message]:
    """Gives the user every turn that is not the assistant's or a tool's."""
    turns = [m if m["role"] in ("assistant", "tool") else {**m, "role": "user"} for m in messages]
    return turns if turns == list(messages) else answer_before_user(merge_neighbours(turns))


def images_as_text(messages: Sequence[Message]) -> list[Message]:
    """Spells out the images' markers, where a template would pass over their parts."""
    return [{**m, "content": _text(m)} if m["role"] != "user" and m.get("content") else m for m in messages]


def result_as_user_turn(message: Message) -> Message:
    return {"role": "user", "content": f"The function returned:\n{_text(message)}"}


def _with_results(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Pairs each turn with the results that follow it."""
    pairs: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and pairs:
            pairs[-1][1].append(message)
        else:
            pairs.append((message, []))
    return pairs


def _merged(turns: list[Message]) -> Message:
    merged: dict[str, Any] = {key: value for turn in turns for key, value in turn.items()}
    contents = [turn["content"] for turn in turns if turn.get("content")]
    if any(isinstance(content, list) for content in contents):
        merged["content"] = [p for c in contents for p in (c if isinstance(c, list) else [text_part(c)])]
    elif contents:
        merged["content"] = "\n\n".join(contents)
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if thoughts := [turn[REASONING_KEYS[0]] for turn in turns if turn.get(REASONING_KEYS[0])]:
        merged |= dict.fromkeys(REASONING_KEYS, "\n\n".join(thoughts))
    return merged


def _text(message: Message) -> str:
    return text_of(message.get("content", ""))


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


# The smallest change first.
REPAIRS: tuple[Repair, ...] = (
    link_results,
    merge_neighbours,
    start_with_user,
    fill_empty_turns,
    one_call_a_turn,
    answer_before_user,
    images_as_text,
    text_before_calls,
    text_into_results,
    instructions_as_user,
    fill_reasoning,
)
