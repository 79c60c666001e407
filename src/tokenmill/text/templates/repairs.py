"""Rewrites a history that the APIs allow into one that a stricter template takes. No repair loses any text."""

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
    """Merges consecutive user turns, and consecutive assistant turns."""
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        turns = list(group)
        merged += [merge_turns(turns)] if role in ("user", "assistant") and len(turns) > 1 else turns
    return merged


def start_with_user(messages: Sequence[Message]) -> list[Message]:
    """Inserts a user turn after the opening instructions, unless one is there."""
    start = next((i for i, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES), len(messages))
    if start < len(messages) and messages[start]["role"] == "user":
        return list(messages)
    return [*messages[:start], {"role": "user", "content": _OPENING}, *messages[start:]]


def fill_empty_turns(messages: Sequence[Message]) -> list[Message]:
    """Gives text to each earlier turn that has neither text nor calls."""
    *earlier, last = messages
    filled = [turn if text_of(turn) or "tool_calls" in turn else {**turn, "content": "(Empty.)"} for turn in earlier]
    return [*filled, last]


def fill_reasoning(messages: Sequence[Message]) -> list[Message]:
    """Gives empty reasoning to each assistant turn that has none."""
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
    """Inserts an assistant turn between a call's results and the next user turn."""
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
    """Moves the text that stands beside calls into an assistant turn before them."""
    turns: list[Message] = []
    for message in messages:
        if "tool_calls" in message and text_of(message):
            turns += [{"role": "assistant", "content": message["content"]}, without_key(message, "content")]
        else:
            turns.append(message)
    return turns


def text_into_results(messages: Sequence[Message]) -> list[Message]:
    """Quotes the text that leads up to calls in their first result, where it can be neither beside nor before them."""
    turns: list[Message] = []
    for message, results in _with_results(merge_neighbours(messages)):
        if "tool_calls" in message and results and text_of(message):
            quoted = f"(Before this call, you said: {text_of(message)})\n{text_of(results[0])}"
            turns += [without_key(message, "content"), {**results[0], "content": quoted}, *results[1:]]
        else:
            turns += [message, *results]
    return turns


def instructions_as_user(messages: Sequence[Message]) -> list[Message]:
    """Gives the user role to every turn that is not the assistant's or a tool's."""
    turns = [m if m["role"] in ("assistant", "tool") else {**m, "role": "user"} for m in messages]
    return turns if turns == list(messages) else answer_before_user(merge_neighbours(turns))


def images_as_text(messages: Sequence[Message]) -> list[Message]:
    """Joins the parts of every turn but the user's into text, for a template that skips image parts there."""
    return [{**m, "content": text_of(m)} if m["role"] != "user" and m.get("content") else m for m in messages]


def result_as_user_turn(message: Message) -> Message:
    return {"role": "user", "content": f"The function returned:\n{text_of(message)}"}


def _with_results(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Pairs each turn with the results that follow it."""
    pairs: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and pairs:
            pairs[-1][1].append(message)
        else:
            pairs.append((message, []))
    return pairs


def merge_turns(turns: Sequence[Message]) -> dict[str, Any]:
    """Joins the content, the calls and the reasoning of several turns into one."""
    merged: dict[str, Any] = {key: value for turn in turns for key, value in turn.items()}
    contents = [turn["content"] for turn in turns if turn.get("content")]
    if any(isinstance(content, list) for content in contents):
        lists = [content if isinstance(content, list) else [text_part(content)] for content in contents]
        merged["content"] = [part for parts in lists for part in parts]
    elif contents:
        merged["content"] = "\n\n".join(contents)
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if thoughts := [turn[REASONING_KEYS[0]] for turn in turns if turn.get(REASONING_KEYS[0])]:
        merged |= dict.fromkeys(REASONING_KEYS, "\n\n".join(thoughts))
    return merged


def without_key(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


# The repairs are tried in this order, from the smallest change to the largest.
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
