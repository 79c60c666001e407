"""Checks that every name in public_names.txt still exists. Only what the user docs show is promised.

These tests reach tokenmill only as a user does, so renaming something internal never needs an edit here.
"""

import ast
import asyncio
import configparser
import dataclasses
import inspect
import re
from contextlib import closing
from pathlib import Path

import pytest

import tokenmill
from tests.support import commands
from tests.support.serving import Client, serve_command

PINNED = configparser.ConfigParser(allow_no_value=True, delimiters=["="])
PINNED.optionxform = str  # keeps the letter case of names
PINNED.read(Path(__file__).with_name("public_names.txt"))


def keywords(section):
    return {name: ast.literal_eval(value) for name, value in PINNED[section].items()}


def pinned_flags():
    flags = {}
    for section in PINNED.sections():
        if section.startswith("flags of "):
            for command in section.removeprefix("flags of ").split():
                flags.setdefault(command, set()).update(PINNED[section])
    return flags


def is_field(cls, name):
    return dataclasses.is_dataclass(cls) and name in {field.name for field in dataclasses.fields(cls)}


def check_parameters(function, pinned):
    """Checks that a call with the pinned parameters binds them, by position before a `*` and by keyword."""
    positional, _, keyword_only = (re.findall(r"\w+", part) for part in pinned.partition("*"))
    signature = inspect.signature(function)
    assert [name for name in signature.parameters if name != "self"][: len(positional)] == positional
    assert set(keyword_only) <= set(signature.parameters)
    required = {
        name
        for name, parameter in signature.parameters.items()
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
    }
    assert required <= {"self", *positional}


@pytest.mark.parametrize("line", PINNED["python"])
def test_a_python_name(line):
    name, is_callable, parameters = line.removesuffix(")").partition("(")
    class_name, _, member = name.partition(".")
    cls = getattr(tokenmill, class_name)
    if is_callable:
        check_parameters(getattr(cls, member) if member else cls, parameters)
    elif member:
        assert is_field(cls, member) or hasattr(cls, member)


@pytest.mark.parametrize("line", PINNED["errors"])
def test_an_error_and_its_base(line):
    name, base = line.removesuffix(")").split("(")
    assert base in [cls.__name__ for cls in getattr(tokenmill, name).__mro__]


def test_the_attributes_of_an_input_error(tiny):
    with pytest.raises(tokenmill.InvalidInputError) as caught:
        tokenmill.LLM(tiny, no_such_option=None)
    assert [name for name in PINNED["error attributes"] if not hasattr(caught.value, name)] == []


def test_the_options_and_chat_options(tiny):
    arguments = [{"role": "user", "content": "Hello"}], tokenmill.SamplingParams(max_tokens=1)
    options, chat_options = keywords("options"), keywords("chat options")
    with tokenmill.LLM(tiny, **options) as llm:
        assert llm.chat(*arguments, **chat_options)
        assert list(llm.stream(*arguments, **chat_options))

    async def use_async_llm():
        async with tokenmill.AsyncLLM(tiny, **options) as llm:
            assert await llm.chat(*arguments, **chat_options)
            assert [delta async for delta in llm.stream(*arguments, **chat_options)]

    asyncio.run(use_async_llm())


@pytest.mark.parametrize("command", pinned_flags())
def test_the_flags_of_a_command(command):
    def complaint(flag):
        return commands.tokenmill(command, flag, 1).stderr.replace(flag, "FLAG")

    listed = re.findall(r"(?:^  |, )(--?[\w-]+)", commands.tokenmill(command, "--help").stdout, re.MULTILINE)
    # A flag that --help hides still exists if it is not treated like an unknown one.
    hidden = sorted(pinned_flags()[command] - set(listed))
    unknown = complaint("--no-such-flag")
    assert [flag for flag in hidden if complaint(flag) == unknown] == []


def test_the_routes(tiny, tmp_path):
    switches = "--enable-runtime-lora", "--enable-tokenizer-info-endpoint", "--enable-server-dev-mode"
    server = serve_command(tmp_path / "log", tiny, "--served-model-name", "NAME", *switches)
    with server as (_, url), closing(Client(url)) as client:

        def status(route):
            method, path = route.split()
            if path.endswith("/ID"):
                stored = client.sdk.responses.create(model="NAME", input="Hello", max_output_tokens=16)
                path = path.removesuffix("ID") + stored.id
            return client.http.request(method, path, json={} if method == "POST" else None).status_code

        assert status("GET /no_such_route") == 404
        assert [route for route in PINNED["routes"] if status(route) in (404, 405)] == []
