"""Ordinary histories and tools, in which every word that must reach the model starts with "must"."""

import json
import re

from tokenmill.api.chat import ChatFormat
from tokenmill.api.inputs import Chat
from tokenmill.checkpoint.config import Config
from tokenmill.options import Options
from tokenmill.text.templates.chat_template import ChatTemplate

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def say(role, word, **others):
    return {"role": role, "content": f"It must{word} be.", **others}


def calling(*words, content=None, **others):
    calls = [
        {"id": f"call_{word}", "type": "function", "function": {"name": "find", "arguments": arguments(word)}}
        for word in words
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls, **others}


def arguments(word):
    return json.dumps({"text": f"mustcall{word}", "limit": 3, "filter": {"tags": [f"mustnested{word}"]}})


def result(word):
    return say("tool", f"result{word}", tool_call_id=f"call_{word}")


def function(name, description=None, **parameters):
    given = {"description": description, "parameters": {"type": "object", **parameters} if parameters else None}
    return {"type": "function", "function": {"name": name} | {key: value for key, value in given.items() if value}}


SYSTEM, USER, ANSWER, AGAIN = say("system", "rule"), say("user", "ask"), say("assistant", "say"), say("user", "more")
ROUND = [calling("a"), result("a")]
CHATS = {
    "plain": [USER, ANSWER, AGAIN],
    "a system prompt": [SYSTEM, USER, ANSWER, AGAIN],
    "only a system prompt": [SYSTEM],
    "two system prompts": [SYSTEM, say("developer", "also"), USER],
    "a later instruction": [SYSTEM, USER, ANSWER, say("system", "later"), AGAIN],
    "an instruction between two user turns": [USER, say("developer", "later"), AGAIN],
    "an instruction last": [SYSTEM, USER, say("system", "later")],
    "two user turns": [SYSTEM, USER, AGAIN],
    "two answers": [USER, ANSWER, say("assistant", "add"), AGAIN],
    "a greeting first": [SYSTEM, ANSWER, USER],
    "an empty answer": [USER, {"role": "assistant", "content": ""}, AGAIN],
    "parts": [{"role": m["role"], "content": [{"type": "text", "text": m["content"]}] * 2} for m in (SYSTEM, USER)],
    "past reasoning": [USER, ANSWER | {"reasoning_content": "Hm."}, AGAIN],
}
TOOL_CHATS = {
    "a result last": [SYSTEM, USER, *ROUND],
    "a whole round": [SYSTEM, USER, *ROUND, ANSWER, AGAIN],
    "two rounds": [USER, *ROUND, calling("b"), result("b")],
    "two calls": [USER, calling("a", "b"), result("a"), result("b")],
    "results out of order": [USER, calling("a", "b"), result("b"), result("a"), ANSWER, AGAIN],
    "text beside a call": [SYSTEM, USER, calling("a", content="It mustlead on."), result("a")],
    "text beside an earlier call": [USER, calling("a", content="It mustlead on."), result("a"), ANSWER, AGAIN],
    "text and reasoning beside calls": [
        *(USER, calling("a", "b", content="It mustlead on.", reasoning_content="Hm."), result("a"), result("b"))
    ],
    "text before a call": [USER, ANSWER, *ROUND],
    "the user after a result": [SYSTEM, USER, *ROUND, AGAIN],
    "an instruction after a result": [SYSTEM, USER, *ROUND, say("developer", "later")],
    "an unanswered call": [USER, calling("a"), AGAIN],
    "a result whose call was cut off": [SYSTEM, result("a"), USER],
    "a call first": [SYSTEM, *ROUND],
    "an agent's history": [
        *(SYSTEM, say("developer", "also"), USER, AGAIN, calling("a", "b", content="It mustlead on.")),
        *(result("a"), result("b"), say("user", "remind"), calling("c"), result("c"), ANSWER, say("user", "last")),
    ],
}

TEXT = {"type": "string", "description": "It mustdescribe."}
FIND = function("find", "It mustfind.", properties={"text": TEXT}, required=["text"])
ITEM = {"type": "object", "properties": {"mustkey": {"enum": ["mustone", "musttwo"], "description": "It mustnest."}}}
TOOLS = {
    "no description": function("mustname", properties={"mustargument": {"type": "string"}}),
    "no parameters": function("mustname", "It mustring."),
    "only a name": function("mustname"),
    "a list of types": function("f", "Does.", properties={"mustargument": {"type": ["string", "null"]}}),
    "a null default": function("f", "Does.", properties={"mustargument": {"type": "string", "default": None}}),
    "any value": function("f", "Does.", properties={"mustargument": True, "mustother": {}}),
    "an array without items": function("f", "Does.", properties={"mustargument": {"type": "array"}}),
    "an enum": function("f", "Does.", properties={"a": {"type": "string", "enum": ["mustone", "musttwo"]}}),
    "a pattern": function("f", "Does.", properties={"a": {"type": "string", "pattern": "mustmatch"}}),
    "a nested object": function("f", "Does.", properties={"a": {"type": "object", "properties": {"mustinner": ITEM}}}),
    "an array of objects": function("f", "Does.", properties={"a": {"type": "array", "items": ITEM}}),
    "a map": function("f", "Does.", properties={"a": {"type": "object", "additionalProperties": ITEM}}),
    "a union": function("f", "Does.", properties={"a": {"anyOf": [ITEM, {"const": "mustconst"}, {"type": "null"}]}}),
    "a reference": function("f", "Does.", properties={"a": {"$ref": "#/$defs/Item"}}, **{"$defs": {"Item": ITEM}}),
    "arguments named like keywords": function(
        "f", "Does.", properties={name: TEXT | {"description": f"must{name}"} for name in ("type", "items", "required")}
    ),
}
CASES = {
    **{name: (messages, None) for name, messages in CHATS.items()},
    **{f"{name}, with tools": (messages, [FIND]) for name, messages in (CHATS | TOOL_CHATS).items()},
    **{f"{name}, without tools": (messages, None) for name, messages in TOOL_CHATS.items()},
    **{f"a tool with {name}": ([USER], [FIND, tool]) for name, tool in TOOLS.items()},
}


def chat_format(source, tokenizer, **options):
    template = ChatTemplate(Config("test", {"chat_template": source}), NAMED_TOKENS)
    return ChatFormat(template, tokenizer, Options(**options))


def turn_of(form, messages, tools=None, **variables):
    return form.turn(Chat(messages, variables, tools), add_special_tokens=False, max_tokens=2**20)


def lost_words(prompt, *given):
    return sorted(word for word in set(re.findall(r"must\w+", json.dumps(given))) if word not in prompt)
