import re
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL
from tests.support.commands import tokenmill
from tokenmill.checkpoint.hub.cache import fetch

SOURCE = Path(__file__).parents[2] / "examples" / "vllm-cli" / "vllm-cli.c"
SEEDED = ["--temperature", "0.7", "--top-p", "0.9", "--top-k", "40", "--seed", str(2**64 - 1)]


@pytest.fixture(scope="module")
def example(build):
    return build("cc", "-std=c99", "-Wextra", "-pedantic", SOURCE)


def statistics(stderr):
    return re.findall(r"^[\w-]+: (run=.* completion_tokens=\d+) secs=\d+\.\d{3} tok_s=\d+\.\d{3}", stderr, re.MULTILINE)


@pytest.mark.parametrize(
    "flags",
    [
        ["--repeat", "2", "--device", "cpu", "--max-num-seqs", "0", "--kv-cache-memory", "0"],
        ["--stream", "--repeat", "2", *SEEDED],
        ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}', *SEEDED],
    ],
)
def test_it_prints_what_run_prints(example, run, flags):
    arguments = ["--model", fetch(SMOL), "--prompt", "Café, tea, café, tea,", "--max-tokens", "24", *flags]
    actual, expected = run(example, *arguments), tokenmill("run", *arguments)
    assert (actual.returncode, actual.stdout) == (0, expected.stdout)
    assert statistics(actual.stderr) == statistics(expected.stderr)
    assert len(actual.stderr.splitlines()) == (3 if "--device" in flags else 2)


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["--prompt"], "missing value for '--prompt'"),
        (["--top_k", "1"], "unknown argument '--top_k'"),
        (["--device", "tpu"], "unknown --device 'tpu' (expected auto, cpu, or cuda)"),
        (["--max-tokens", "abc"], "invalid value 'abc' for '--max-tokens'"),
        (["--prompt", "Hi"], "--model <dir> is required"),
        (["--model", "m"], '--prompt "<text>" is required'),
    ],
)
def test_usage_errors(example, run, arguments, line):
    done = run(example, *arguments)
    assert (done.returncode, done.stderr) == (2, f"vllm-cli: {line}\n{run(example, '-h').stdout}")


def test_failures(example, run, tiny):
    for arguments, start, printed in (
        (["--model", "/no/model"], "model load failed (status 2): ", ""),
        (["--model", tiny, "--device", "cuda"], "model load failed (status 2): ", ""),
        (["--model", tiny, "--top-p", "7"], "completion failed (status 3): top_p ", ""),
        (["--model", tiny, "--top-p", "7", "--stream"], "streaming completion failed (status 3): top_p ", "\n"),
    ):
        done = run(example, "--prompt", "Hi", *arguments, CUDA_VISIBLE_DEVICES="")
        assert (done.returncode, done.stdout) == (1, printed)
        assert done.stderr.splitlines()[-1].startswith(f"vllm-cli: {start}")
