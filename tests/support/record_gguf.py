"""Remakes tests/data/gguf: what llama.cpp's converter writes for very small random checkpoints of ours.

Beside the files goes what transformers makes of each checkpoint. Usage: python -m tests.support.record_gguf [NAME ...]
With names, it remakes only those.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.support import checkpoints, converter
from tests.support.converter import CASES, resized
from tests.support.drafts import add_mtp_head

RECORDED = Path(__file__).parents[1] / "data/gguf"
RECORDED_MTP = RECORDED / "mtp"
MTP_CASES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp")
_VOCAB_SIZE = 40
_SIZES = {"vocab_size": _VOCAB_SIZE, "vocab_size_per_layer_input": _VOCAB_SIZE, "hidden_size": 16, "n_embd": 16}
_SIZES |= {"num_attention_heads": 4, "n_head": 4, "head_dim": 8, "query_pre_attn_scalar": 8, "global_head_dim": 16}
_SIZES |= {"intermediate_size": 6, "moe_intermediate_size": 3, "shared_expert_intermediate_size": 5}
_SIZES |= {"shared_intermediate_size": 5}
_SIZES |= {"num_experts": 4, "num_local_experts": 4, "hidden_size_per_layer_input": 3, "n_positions": 96, "n_ctx": 96}
_SIZES |= {"linear_key_head_dim": 4, "linear_value_head_dim": 3, "kv_lora_rank": 8, "q_lora_rank": 5}
_SIZES |= {"qk_nope_head_dim": 4, "qk_rope_head_dim": 6, "v_head_dim": 3}
_SIZES |= {"mamba_d_state": 3, "ssm_state_size": 3, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_routed_experts": 8}
_SIZES |= {"moe_shared_expert_intermediate_size": 5, "moe_latent_size": 6, "hc_count": 2, "hc_lowrank": 3}
_SIZES |= {
    "indexer_head_dim": 8,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ple_embed_dim": 8,
    "ngram_vocab_size_base": 20,
}
_SHALLOW, _HYBRID = {"num_hidden_layers": 2}, {"num_hidden_layers": 4, "head_dim": 16}
_LATENT = _SHALLOW | {"num_key_value_heads": 4}
_CHANGES = {
    **dict.fromkeys(("llama", "llama_fused", "mistral", "ministral3", "mixtral", "smollm3", "granite"), _SHALLOW),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "phi3", "olmo2", "glm4", "gpt_oss"), _SHALLOW),
    **{name: {} for name in ("gemma2", "gemma3", "gemma4", "gemma4_moe", "olmo3", "gpt2")},
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe_fused", "qwen4_exp"), _HYBRID),
    **dict.fromkeys(("deepseek_v2_lite", "deepseek_v3"), _LATENT),
    **dict.fromkeys(("gemma", "granitemoeshared", "olmoe", "qwen2_moe", "seed_oss", "glm4_moe"), _SHALLOW),
    **dict.fromkeys(("glm4_moe_lite", "minicpm3"), _LATENT | {"qk_rope_head_dim": 8}),
    **dict.fromkeys(("stablelm", "stablelm_12b"), _SHALLOW),
    **{name: {} for name in ("lfm2", "lfm2_moe", "lfm3", "granite4", "nemotron_h", "nemotron_h_moe")},
    "muse_glimmer": {},
    "phi": _SHALLOW | {"intermediate_size": 64},
    "glm": _SHALLOW | {"head_dim": 4},
    "phi4_mini": _SHALLOW | {"hidden_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1},
    "gpt_oss_mxfp4": _SHALLOW | {"hidden_size": 32, "intermediate_size": 32},
}
UNRECORDED = [name for name in CASES if name not in _CHANGES]


def save_mtp_case(folder, name):
    # From a config as transformers saves it, the converter records no compress ratio, so it is the published one.
    case = resized(CASES[name], **_SIZES | _HYBRID, indexer_compress_ratio=4)
    converter.save_case(folder, case._replace(edit=add_mtp_head))
    if name == "qwen4_exp":  # its logits are so flat that the sampler's noise alone would choose the drafts
        tensors = load_file(folder / "model.safetensors")
        tensors["lm_head.weight"] *= 4
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def mtp_jobs(scratch, names):
    """Each model with its head inside, and as two files."""
    RECORDED_MTP.mkdir(exist_ok=True)
    forms = {"{}-whole": (), "{}-body": ("--no-mtp",), "mtp-{}-body": ("--mtp",)}
    folders = {name: save_mtp_case(Path(scratch, "mtp", name), name) for name in MTP_CASES if name in names}
    return [
        (folder, RECORDED_MTP / f"{form.format(name)}.gguf", "bf16", *flags)
        for name, folder in folders.items()
        for form, flags in forms.items()
    ]


def main(names):
    prompt = random.Random(0).choices(range(_VOCAB_SIZE), k=80)
    logprobs, jobs = json.loads((RECORDED / "logprobs.json").read_text()) if names else {}, []
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or _CHANGES:
            case = resized(CASES[name.removesuffix("_mxfp4")], **_SIZES | _CHANGES[name])
            folder = source = converter.save_case(Path(scratch, name), case)
            if name.endswith("_mxfp4"):
                source = converter.save_mxfp4_twin(folder, Path(scratch, "packed", name))
            rows = checkpoints.reference_logprobs(checkpoints.reference_model(folder), prompt)
            logprobs[name] = [round(float(row[token]), 4) for row, token in zip(rows, prompt[1:], strict=False)]
            jobs.append((source, RECORDED / f"{name}.gguf", "bf16", *case.flags))
        converter.convert(jobs + mtp_jobs(scratch, names or MTP_CASES))
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in ({"prompt": prompt} | logprobs).items()]
    (RECORDED / "logprobs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
