"""Remakes tests/data/mmproj: the model and the mmproj that llama.cpp's converter writes for small random checkpoints.

Beside the files goes what transformers makes of each checkpoint. Usage: python -m tests.support.mmproj
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch

from tests.support import checkpoints, converter
from tests.support.families import FAMILIES
from tests.support.vision import SEEING, asking, noise, reference_logprobs, save_vision_model, tiny_inputs
from tokenmill import LLM, SamplingParams

RECORDED = Path(__file__).parents[1] / "data/mmproj"
CONVERTED = [kind for kind in SEEING if kind not in ("qwen4", "qwen4_moe")]  # which the converter lacks
KINDS = [kind for kind in CONVERTED if kind not in ("smolvlm", "qwen3_5_moe")]  # those two have nothing of their own
MESSAGES = asking("What are these?", noise(70, 30), noise(9, 25, 1))

_VOCAB_SIZE = 264
_SIZES = {"vocab_size": _VOCAB_SIZE, "vocab_size_per_layer_input": _VOCAB_SIZE}
_SMALL = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 6}
_SMALL |= {"moe_intermediate_size": 3, "hidden_size_per_layer_input": 3, "linear_value_head_dim": 3}
_SMALL_VISION = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2}
_SMALL_VISION |= {"mm_embed_dim": 12, "output_proj_dims": 12}
# What GGUF cannot record is changed to what published models have.
_PUBLISHED = {
    "llama": {"hidden_act": "silu"},
    "gemma3": {"query_pre_attn_scalar": 20, "layer_types": None, "num_hidden_layers": 6, "rope_parameters": None},
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen4_exp": {"output_gate_type": "sigmoid", "ple_layer_ids": [3], "indexer_compress_ratio": 4}
    | {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2},
}
_SPELLINGS = {
    "qwen": ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "gemma3": ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    "gemma4": ("<|image|>", "<|image>", "<image|>"),
}


def save_case(folder, kind, *, is_small=False):
    family, vision = SEEING[kind][:2]
    sizes = _SIZES | (_SMALL if is_small else {})
    changes = {key: size for key, size in sizes.items() if FAMILIES[family][1].get(key)} | _PUBLISHED.get(family, {})
    vision_changes = {key: size for key, size in _SMALL_VISION.items() if is_small and key in vision}
    if "qwen" in kind:
        vision_changes |= {"hidden_size": 16} if is_small else {}
        vision_changes["deepstack_visual_indexes"] = [1, 2] if "qwen3_vl" in kind else []
    folder.parent.mkdir(parents=True, exist_ok=True)
    return save_vision_model(folder, kind, "bfloat16", vision_changes, **changes)


def conversions(folder, kind, destination):
    """The converter's two jobs, on a copy that is spelled as published. Its tokens keep their ids."""
    copy = checkpoints.copy(folder, folder.with_name(f"{folder.name}-published"))
    spellings = next((names for family, names in _SPELLINGS.items() if kind.startswith(family)), ())
    for path in (copy / "tokenizer.json", copy / "chat_template.jinja"):
        text = path.read_text()
        for ours, theirs in zip(("<image>", "<start>", "<end>"), spellings, strict=False):
            text = text.replace(ours, theirs)
        path.write_text(text)
    _respell_vocabulary(copy, is_byte_level="gemma4" not in kind)
    mean, std = ([0.0] * 3, [1.0] * 3) if "gemma4" in kind else ([0.5] * 3, [0.5] * 3)
    if "qwen" in kind:
        mean, std = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
    checkpoints.edit_json(copy / "preprocessor_config.json", image_mean=mean, image_std=std, image_seq_length=36)
    if kind == "qwen3_vl_moe":
        converter.CASES[kind].edit(copy)
    if kind == "gemma3":
        tensors = safetensors.torch.load_file(copy / "model.safetensors")
        tensors = {
            name.replace("vision_tower.", "vision_tower.vision_model."): values for name, values in tensors.items()
        }
        safetensors.torch.save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    text, family = json.loads((copy / "config.json").read_text())["text_config"], SEEING[kind][0]
    if "gemma4" in kind:
        del text["per_layer_config"]
        text |= {key: size for key, size in FAMILIES[family][1].items() if "global" in key}
    if family == "llama":
        text["architectures"] = ["LlamaForCausalLM"]
    checkpoints.edit_json(copy / "config.json", text_config=text)
    flags = ("--no-mtp",) if kind.startswith(("qwen3_5", "qwen4")) else ()
    return [
        (copy, destination / f"{kind}.gguf", "bf16", *flags),
        (copy, destination / f"mmproj-{kind}.gguf", "bf16", "--mmproj"),
    ]


def _respell_vocabulary(folder, is_byte_level):
    """The converter wants a merge, and for Gemma 4 a vocabulary in SentencePiece's style."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    model, renamed = tokenizer["model"], {"ā": "ĀĀ"} | ({} if is_byte_level else {"Ġ": "▁", "Ċ": "\n"})
    model["vocab"] = {renamed.get(token, token): index for token, index in model["vocab"].items()}
    model |= {"merges": [["Ā", "Ā"]], "byte_fallback": not is_byte_level}
    tokenizer["decoder"] = {"type": "Sequence", "decoders": [{"type": "Fuse"}]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>", "pad_token": "<pad>"}
    named["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(named))


def expected_of(folder, kind):
    """The prompt's ids, and at each position the logprob of the next one."""
    inputs = tiny_inputs(folder, kind, MESSAGES)
    rows = reference_logprobs(checkpoints.reference_model(folder, "AutoModelForImageTextToText"), inputs)
    ids = inputs["input_ids"][0].tolist()
    return {"ids": ids, "logprobs": [round(float(row[token]), 4) for row, token in zip(rows, ids[1:], strict=False)]}


def ask(model, kind, **options):
    """With the sizes that an mmproj file does not record."""
    settings = SEEING[kind][4]
    sizes = {key: settings[key] for key in ("size", "max_soft_tokens") if key in settings and "gemma3" not in kind}
    options = {"mm_processor_kwargs": None if SEEING[kind][0] == "llama" else sizes, "kv_cache_dtype": "f32"} | options
    with LLM(model, max_num_batched_tokens=23, **options) as llm:
        return llm.chat(MESSAGES, SamplingParams(max_tokens=1, prompt_logprobs=0))[0]


def error_of(result, expected):
    assert result.prompt_token_ids == expected["ids"]
    rows = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return np.abs(np.subtract([row[token].logprob for token, row in rows], expected["logprobs"])).max()


def copy_recorded(folder, kind, model="m.gguf", mmproj="mmproj-m.gguf"):
    for source, name in ((f"{kind}.gguf", model), (f"mmproj-{kind}.gguf", mmproj)):
        if name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(RECORDED / source, folder / name)
    return folder / (model or mmproj)


def main():
    RECORDED.mkdir(exist_ok=True)
    lines, jobs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for kind in KINDS:
            folder = save_case(Path(scratch, kind), kind, is_small=True)
            lines.append(f"{json.dumps(kind)}: {json.dumps(expected_of(folder, kind), separators=(',', ':'))}")
            jobs += conversions(folder, kind, RECORDED)
        converter.convert(jobs)
    (RECORDED / "logprobs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
