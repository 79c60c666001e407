"""Remakes tests/data/release: the files that an earlier release writes for a very small random model of ours.

Beside them go that release's logprobs and its C header. Usage: python -m tests.support.record_release VENV
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.checkpoints import TINY, save_weights
from tests.support.gguf_files import Type, random_blocks, write_gguf
from tests.support.mock_hub import REPO, MockHub

RECORDED = Path(__file__).parents[1] / "data/release"
ISA = "portable"  # it is part of a cache entry's name, and every machine has this one
PROMPT = "The quick brown fox jumps over the lazy dog."
# Each is a path in the repository and a weight format. The release widens the GGUF file's IQ4_NL to int8.
CASES = {"stored": (REPO, "stored"), "int8": (REPO, "int8"), "int4": (REPO, "int4"), "gguf": ("test/gguf", "stored")}

_SIZES = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_GRAPH_FLAGS = (
    *("--task", "text_generation", "--max_num_seqs", "3", "--max_num_batched_tokens", "32", "--max_prompt_len", "50"),
    *("--cache_size", "1", "--kv_cache_precision", "f32", "--tool_parser", "hermes3", "--reasoning_parser", "qwen3"),
    *("--enable_tool_guided_generation", "true", "--target_device", "CPU", "--graph_queue_max_size", "4"),
)
_SCORE = """
import sys
from tokenmill import LLM, SamplingParams
llm = LLM(sys.argv[1], weight_format=sys.argv[2], kv_cache_dtype="f32")
[result] = llm.generate(sys.argv[3], SamplingParams(max_tokens=0, prompt_logprobs=0))
print([round(row[token].logprob, 4) for row, token in zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:])])
"""


def save_model(folder):
    """Saves a Llama whose vocabulary is the bytes and one merge, since a published one would take megabytes."""
    save_weights(folder, "llama", TINY | _SIZES)
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["he"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("h", "e")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    template = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[2], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def save_gguf(source, path):
    """Saves the model with an output matrix in IQ4_NL."""

    def add_head(writer):
        blocks = random_blocks(np.random.default_rng(0), "IQ4_NL", _SIZES["vocab_size"], _SIZES["hidden_size"], 3e-3)
        writer.add_tensor("output.weight", blocks, raw_dtype=Type.IQ4_NL)

    path.parent.mkdir()
    write_gguf(source, path, "Q4_0", add_head)


def main(venv):
    def run(program, *arguments):
        return subprocess.check_output([venv / "bin" / program, *arguments], cwd=RECORDED, env=environment, text=True)

    shutil.rmtree(RECORDED, ignore_errors=True)
    RECORDED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        hub = MockHub(source := save_model(Path(scratch, "model")))
        environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": scratch, "HF_TOKEN": "", "TOKENMILL_ISA": ISA}
        environment |= {"OVMS_MODEL_REPOSITORY_PATH": "models", "TOKENMILL_CACHE": "cache"}
        run("tokenmill", "ovms", "--pull", "--source_model", REPO, *_GRAPH_FLAGS)
        hub.stop()
        save_gguf(source, RECORDED / "models/test/gguf/model.gguf")
    run("tokenmill", "ovms", "--configure", "--model_path", "models/test/gguf")
    for name in (REPO, "test/gguf"):
        run("tokenmill", "ovms", "--add_to_config", "--model_name", name)

    lines, entries = [], set()
    for name, (path, weight_format) in CASES.items():
        logprobs = json.loads(run("python", "-c", _SCORE, f"models/{path}", weight_format, PROMPT))
        [entry] = set(RECORDED.glob("cache/*/*.bin")) - entries
        entries.add(entry)
        lines.append(f"{json.dumps(name)}: {json.dumps({'entry': entry.name, 'logprobs': logprobs})}")
    (RECORDED / "cases.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    shutil.copy(Path(run("tokenmill", "c-config", "--cflags").strip().removeprefix("-I"), "vllm.h"), RECORDED)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
