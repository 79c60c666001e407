"""What programs may rely on. A line of public_names.txt that has been released is never removed or changed."""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import tokenmill
from tokenmill.api.inputs import ChatOptions
from tokenmill.cli.main import _COMMANDS
from tokenmill.options import Options
from tokenmill.server.app import create_app
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.service import Service
from tokenmill.server.settings import Settings


class Intercepted(BaseException):
    pass


def python_names():
    for name in tokenmill.__all__:
        kind = getattr(tokenmill, name)
        yield f"{name}({', '.join(base.__name__ for base in kind.__bases__)})" if issubclass(kind, Exception) else name
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        for member in {*dir(kind), *fields} - {*dir(Exception)}:
            if not member.startswith("_"):
                function = getattr(kind, member, None)
                parameters = list(inspect.signature(function).parameters)[1:] if inspect.isfunction(function) else None
                yield f"{name}.{member}" + ("" if parameters is None else f"({', '.join(parameters)})")
    yield from (f"option {field.name}" for field in dataclasses.fields(Options))
    yield from (f"chat option {name}" for name in ChatOptions.__annotations__)


def flags():
    def intercept(parser, *_):
        raise Intercepted(parser)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "parse_known_args", intercept)
        for command in _COMMANDS:
            with pytest.raises(Intercepted) as caught:
                importlib.import_module(f"tokenmill.cli.{command.replace('-', '_')}").main(["--help"])
            yield from (f"tokenmill {command} {flag}" for flag in caught.value.args[0]._option_string_actions)


def routes():
    switches = {field.name: True for field in dataclasses.fields(Settings) if field.name.startswith("enable_")}
    for route in create_app(Service(ModelManager(list), Settings(**switches))).routes:
        yield from (f"{method} {route.path}" for method in route.methods - {"HEAD"})


def test_the_names_flags_and_routes_are_those_that_are_pinned():
    pinned = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    assert sorted({*python_names(), *flags(), *routes()}) == pinned
