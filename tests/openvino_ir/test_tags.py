"""Each tool format's tags, as OpenVINO enforces them on a random model, against the scanner that reads the result."""

import json
from dataclasses import replace
from queue import SimpleQueue

import pytest

from tokenmill import InvalidInputError, SamplingParams
from tokenmill.api.outputs import whole_choice
from tokenmill.openvino.tags import turn_tags
from tokenmill.text.output.formats import Expectation
from tokenmill.text.output.parsers import THINK, TOOL_FORMATS
from tokenmill.text.output.writing import write_calls
from tokenmill.text.tools import check_tool_use

TOOL = {"type": "function", "function": {"name": "grind", "parameters": {"const": {"fine": True}}}}
JSON_FORMATS = ["hermes3", "smollm2", "llama3", "phi4", "mistral", "devstral", "deepseek_v3", "granite-20b-fc"]
JSON_FORMATS += ["apertus", "cohere_command3", "gigachat3.0"]


@pytest.fixture(scope="module")
def write(open_ir):
    def write(expected, choice):
        tags = turn_tags(None, expected, check_tool_use([TOOL], choice, False))
        request = llm._model.prepare_prompt("Hi", SamplingParams(temperature=0, max_tokens=120)).request
        deltas = SimpleQueue()
        llm._model.engine.submit([replace(request, structural_tags=tags)], deltas.put)
        return whole_choice([deltas.get(timeout=60)])

    with open_ir() as llm:
        yield write


@pytest.mark.parametrize("name", JSON_FORMATS)
def test_a_call_has_its_formats_framing(write, name):
    form = TOOL_FORMATS[name]
    delta = write(Expectation(calls=form), "required")
    before, _, after = write_calls(form, [("grind", {})]).partition("{}")
    assert delta.finish_reason == "stop"
    assert json.loads(delta.text[len(before) : len(delta.text) - len(after)]) == {"fine": True}
    assert delta.text.startswith(before)
    assert delta.text.endswith(after)


@pytest.mark.parametrize("name", JSON_FORMATS)
def test_text_and_reasoning_stay_free(write, name):
    for expected, choice in ((Expectation(), "auto"), (Expectation(THINK, thought="open"), "required")):
        delta = write(replace(expected, calls=TOOL_FORMATS[name]), choice)
        assert delta.finish_reason == "length"
        assert "grind" not in delta.text


@pytest.mark.parametrize("name", ["qwen3coder", "pythonic", "kimi_k2"])
def test_other_formats_are_refused(name):
    with pytest.raises(InvalidInputError, match="tools cannot be enforced"):
        turn_tags(None, Expectation(calls=TOOL_FORMATS[name]), check_tool_use([TOOL], "required", True))
