import re
import signal
import subprocess

import pytest

from tests.support.checkpoints import SMOL
from tests.support.commands import COMMAND, tokenmill
from tokenmill import SamplingParams
from tokenmill.cli.flags import Parser, add_sampling_flags, sampling_params, size

FRANCE = ["--prompt", "The capital of France is"]
STATISTICS = (
    r"tokenmill: run={} finish_reason=length prompt_tokens=5 completion_tokens=16 "
    r"secs=\d+\.\d{{3}} tok_s=\d+\.\d{{3}}"
)


def test_text_goes_to_stdout_and_the_rest_to_stderr(smol):
    done = tokenmill("run", "--model", SMOL, *FRANCE, "--repeat", "2", "--threads", "1", "--threads", "2")
    expected = smol.generate(FRANCE[1], SamplingParams(temperature=0, max_tokens=16))[0].outputs[0].text
    assert (done.returncode, done.stdout) == (0, expected + "\n")
    loading, start_up, advice, first, second = done.stderr.splitlines()
    assert loading == f"tokenmill: loading model from {SMOL}"
    assert re.fullmatch(r"tokenmill: device cpu, tier \w+, threads 2, weights stored 256.5 MiB, KV .*", start_up)
    assert "--weight-format int8" in advice
    assert re.fullmatch(STATISTICS.format("1/2"), first)
    assert re.fullmatch(STATISTICS.format("2/2"), second)


def test_streaming_prints_the_same_sample(smol):
    flags = ["--temperature", "0.9", "--top-p", "0.8", "--top-k", "30", "--seed", str(2**64 - 1)]
    params = SamplingParams(temperature=0.9, top_p=0.8, top_k=30, seed=2**64 - 1, max_tokens=16)
    done = tokenmill("run", SMOL, "--prompt", "--not a flag", *flags, "--stream", "--repeat", "3")
    assert done.stdout == smol.generate("--not a flag", params)[0].outputs[0].text + "\n"
    assert done.stderr.splitlines()[-1] == "tokenmill: --repeat with --stream not supported; using 1"


def test_the_samplers_have_the_flags_of_llama_cpp():
    def parse(text):
        add_sampling_flags(parser := Parser("run", "", None))
        return sampling_params(parser.parse(["model", *text.split()]))

    assert parse("--typical 0.9 --top-nsigma 2 --xtc-probability 0.5 --xtc-threshold 0.2") == SamplingParams(
        typical_p=0.9, top_n_sigma=2, xtc_probability=0.5, xtc_threshold=0.2
    )
    assert parse("--dry-multiplier 0.8 --dry-base 2 --dry-allowed-length 3 --dry-penalty-last-n -1") == SamplingParams(
        dry_multiplier=0.8, dry_base=2, dry_allowed_length=3, dry_penalty_last_n=-1
    )
    assert parse("--repeat-penalty 1.1 --repeat-last-n 9 --bad-words a --bad-words b") == SamplingParams(
        repetition_penalty=1.1, repeat_last_n=9, bad_words=["a", "b"]
    )
    assert parse("--dry-sequence-breaker ! --dry-sequence-breaker ?").dry_sequence_breakers == ("!", "?")
    assert parse("--dry-sequence-breaker ! --dry-sequence-breaker none").dry_sequence_breakers == ()


def test_zero_means_the_default_or_the_whole_context(tiny):
    zeros = ["--max-tokens", "0", "--repeat", "0", "--max-num-seqs", "0", "--kv-cache-memory", "0"]
    done = tokenmill("run", tiny, *FRANCE, *zeros, "--max-model-len", "40", "--gpu-memory-utilization", "0.5")
    assert "run=1/1 finish_reason=length prompt_tokens=5 completion_tokens=35" in done.stderr
    assert "--gpu-memory-utilization has no effect" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model"], "missing value for '--model'"),
        (["m", *FRANCE, "--max-tok", "3"], "unknown argument '--max-tok'"),
        (["--prompt", "The", "capital", "--model", "m"], "unknown argument 'capital'"),
        (["m", *FRANCE, "--max-tokens", "--"], "invalid int value: '--'"),
        (["m", "extra"], "unknown argument 'extra'"),
        (["m", *FRANCE, "--device", "tpu"], "unknown --device 'tpu' (expected auto, cpu, or cuda)"),
        (FRANCE, "--model <dir> is required"),
        (["m"], '--prompt "<text>" is required'),
        (["m", *FRANCE, "--max-tokens", "abc"], "argument --max-tokens: invalid int value: 'abc'"),
        (["m", *FRANCE, "--speculative-config", "[" * 9999], "mend it"),
        (["m", *FRANCE, "--plugin-config", "[]"], "--plugin-config: its value must be a JSON object, not []"),
        (["m", *FRANCE, "--kv-cache-memory", "lots"], "invalid size value: 'lots'"),
    ],
)
def test_bad_arguments_exit_2_with_the_usage(arguments, message):
    done = tokenmill("run", *arguments)
    first, second = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert first.startswith("tokenmill: ")
    assert first.endswith(message)
    assert second.startswith("usage: tokenmill run")


@pytest.mark.parametrize(
    ("arguments", "stdout", "message"),
    [
        (["--model", "~absent/m"], "", "model load failed (status 2): ~absent/m does not exist"),
        (["--device", "cuda"], "", "model load failed (status 2): device cuda"),
        (
            ["--kv-cache-memory", "20K", "--max-model-len", "99"],
            "",
            "model load failed (status 2): --max-model-len",
        ),
        (
            ["--speculative-config", '{"method": "ngram"}'],
            "",
            "model load failed (status 1): --speculative-config",
        ),
        (["--max-model-len", "4"], "", "completion failed (status 3): --prompt came to 5 tokens"),
        (["--top-p", "2"], "", "completion failed (status 3): --top-p must be"),
        (
            ["--prompt", "", "--stream"],
            "\n",
            "streaming completion failed (status 3): --prompt must not be empty",
        ),
    ],
)
def test_failures_exit_1_with_one_line(tiny, arguments, stdout, message):
    done = tokenmill("run", "--model", tiny, *FRANCE, *arguments)
    assert (done.returncode, done.stdout) == (1, stdout)
    assert done.stderr.splitlines()[-1].startswith(f"tokenmill: {message}")


@pytest.mark.parametrize("arguments", [["--help"], ["run", "-h"], ["chat", "--help"]])
def test_help_goes_to_stdout(arguments):
    done = tokenmill(*arguments)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("usage: tokenmill")


@pytest.mark.parametrize(("interrupt", "code"), [(True, 130), (False, 141)], ids=["Ctrl-C", "closed pipe"])
@pytest.mark.usefixtures("smol")  # downloads the model
def test_it_stops_quietly(interrupt, code):
    command = [*COMMAND, "run", SMOL, *FRANCE, "--max-tokens", "0", "--ignore-eos", "--stream"]
    foreground = ["env", "--default-signal=INT"]  # a background job ignores SIGINT, and so would its children
    with subprocess.Popen([*foreground, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT) if interrupt else process.stdout.close()
        assert process.wait(60) == code
        assert len(process.stderr.read().splitlines()) == 3  # those of the start


def test_sizes():
    assert [size(text) for text in ("4096", "2GiB", "2g", "1.5 MB", "0")] == [
        4096,
        2**31,
        2**31,
        1_500_000,
        None,
    ]


def test_a_prompt_from_a_file_and_a_pointer_to_chat_if_the_answer_is_empty(tmp_path):
    (tmp_path / "prompt.txt").write_text("\ufeffThe capital of France is")
    assert "Paris" in tokenmill("run", SMOL, "--prompt-file", tmp_path / "prompt.txt").stdout
    done = tokenmill("run", SMOL, "--prompt-file", "-", stdin="What is the capital of France?")
    assert (done.stdout, "try `tokenmill chat" in done.stderr) == ("\n", True)
