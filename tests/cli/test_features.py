"""Speculation, adapters and beams from the command line."""

import json
import re

import pytest

from tests.support.adapters import save_adapter
from tests.support.checkpoints import SMOL
from tests.support.commands import tokenmill
from tests.support.mock_hub import REPO, MockHub
from tokenmill import LLM, SamplingParams
from tokenmill.cli.flags import Parser


def test_a_draft_prints_the_same_text_and_its_acceptance(smol):
    prompt = "tick tock " * 12
    expected = smol.generate(prompt, SamplingParams(temperature=0, max_tokens=16))[0].outputs[0].text
    config = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
    done = tokenmill("run", SMOL, "--prompt", prompt, "--speculative-config", config)
    assert done.stdout == expected + "\n"
    assert re.search(r"tok_s=\S+ drafted_tokens=\d+ accepted_tokens=\d+ acceptance=[01]\.\d{3}\n$", done.stderr)


def test_an_adapter_from_the_hub_with_beams(tiny, tmp_path):
    save_adapter(tiny, tmp_path / "adapter")
    with LLM(tiny, lora_modules={"own": {"path": tmp_path / "adapter", "alpha": 2}}) as llm:
        [result] = llm.generate("Hi", SamplingParams(best_of=3, max_tokens=16), lora="own")
    hub = MockHub(tmp_path / "adapter")
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
    try:
        done = tokenmill(
            "run", tiny, "--prompt", "Hi", "--lora-modules", f"{REPO}:2", "--best-of", "3", env=environment
        )
    finally:
        hub.stop()
    assert done.stdout == result.outputs[0].text + "\n"


def test_several_adapters_need_a_choice(tiny):
    done = tokenmill("run", tiny, "--prompt", "Hi", "--lora-modules", "a=x", "b=y")
    assert (done.returncode, done.stderr.splitlines()[0]) == (
        2,
        "tokenmill: --lora must name one of --lora-modules: a, b",
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ["m", "--lora-modules", "a=x/y:0.5", "z/pirate.safetensors"],
            {"a": ("x/y", 0.5), "pirate": ("z/pirate.safetensors", 1)},
        ),
        (["--lora-modules", "z/llama-3.1/", "b=c:d", "m"], {"llama-3.1": ("z/llama-3.1/", 1), "b": ("c:d", 1)}),
        (["--model", "m", "--lora-modules", "a=x", "--lora-modules", "y:-1"], {"a": ("x", 1), "y": ("y", -1)}),
        (["m", "--lora-modules", '{"name": "a", "path": "x", "base_model_name": "m"}'], {"a": ("x", 1)}),
    ],
)
def test_the_spellings_of_adapters(arguments, expected):
    args = Parser("run", "", None).parse(arguments)
    assert args.model == "m"
    assert {name: (module["path"], module.get("alpha", 1)) for name, module in args.lora_modules.items()} == expected
