"""Random checkpoints of each family, and the GGUF files that llama.cpp's converter makes of them."""

import io
import json
import string
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import safetensors.torch

from tests.support import checkpoints, llama_cpp
from tests.support.drafts import add_deepseek_mtp_head
from tests.support.families import FAMILIES
from tokenmill.checkpoint.gguf.reader import read_gguf

_PUBLISHED = "as_published"


class Case(NamedTuple):
    model_type: str
    config: dict
    flags: tuple[str, ...] = ()
    kind: str = "AutoModelForCausalLM"
    edit: Callable[[Path], None] = lambda folder: None


def _case(family, *flags, without=(), **changes):
    model_type, config = FAMILIES[family]
    return Case(model_type, {key: value for key, value in (config | changes).items() if key not in without}, flags)


def _wrapped(wrapper, text, vision):
    own_type = {"model_type": text.model_type} if wrapper == "mistral3" else {}
    config = {"text_config": text.config | own_type, "vision_config": vision}
    config["tie_word_embeddings"] = text.config["tie_word_embeddings"]
    return Case(wrapper, config, text.flags, "AutoModelForImageTextToText")


def _add_mtp_layer(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    layer = {name.split("layers.3.")[1]: value for name, value in tensors.items() if "layers.3." in name}
    tensors |= {f"mtp.layers.0.{name}": value.clone() for name, value in layer.items()}
    tensors["mtp.norm.weight"] = layer["input_layernorm.weight"].clone()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _store_experts_inputs_first(folder):
    """As Qwen3-VL's are published."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors |= {name: value.mT.contiguous() for name, value in tensors.items() if ".experts." in name}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _as_published(case, *spelled, remove=()):
    """Gives the converter a copy with these keys as the case spells them, which transformers does otherwise.

    The copy's model_type is unknown, or else the converter would have transformers respell its config again.
    """

    def edit(folder):
        changes = {key: case.config[key] for key in spelled} | {"model_type": "unknown"}
        checkpoints.edit_json(checkpoints.copy(folder, folder / _PUBLISHED) / "config.json", remove, **changes)

    return case._replace(edit=edit)


def _granite4(family, **changes):
    # The converter pads this vocabulary to a multiple of 8, and not the embedding.
    return _as_published(_case(family, vocab_size=1000, **changes), "layer_types")


def _nemotron_h(family, remove=(), **changes):
    case = _case(family, vocab_size=1000, mamba_head_dim=32, **changes)
    return _as_published(case, "hybrid_override_pattern", "num_hidden_layers", remove=["layers_block_type", *remove])


_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 64}
_MROPE = {"head_dim": 12, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
_SHORT_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 512}
_SHORT_ROPE |= {"short_factor": [2.0, 3.0, 4.0, 5.0], "long_factor": [2.0, 3.0, 4.0, 5.0]}
_MUSE = FAMILIES["muse_glimmer"][1]["text_config"] | {"post_norm_eps": 1e-8, "layer_rope_theta": [1e4, 0, 1e4]}
_PHI2 = {"intermediate_size": 4 * FAMILIES["phi"][1]["hidden_size"]}
_NO_MTP = "--no-mtp"
_NO_MAMBA = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
_GRANITE4 = {"mamba_n_groups": 2, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
_EXPERT_KEYS = ["num_experts_per_tok", "n_routed_experts", "n_shared_experts", "n_group", "topk_group"]
_QWEN4 = {"output_gate_type": "sigmoid", "ple_layer_ids": [3], "indexer_compress_ratio": 8}
_QWEN4 |= {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}

# What GGUF cannot record is changed to what published models have: windows, activations, score scales and so on.
CASES = {
    "llama": _case("llama", hidden_act="silu", rope_parameters=_LLAMA3),
    "mistral": _case("mistral", sliding_window=None),
    "ministral3": _case("ministral3"),
    "mixtral": _case("mixtral"),
    "qwen2": _case("qwen2", use_sliding_window=False, rope_parameters=_YARN),
    "qwen3": _case("qwen3"),
    "qwen3_moe": _case("qwen3_moe", mlp_only_layers=[]),
    "qwen3_next": _case("qwen3_next", _NO_MTP, norm_topk_prob=True, decoder_sparse_step=1),
    "qwen3_5": _case("qwen3_5")._replace(edit=_add_mtp_layer),
    "qwen3_5_moe": _case("qwen3_5_moe", _NO_MTP),
    "smollm3": _case("smollm3", use_sliding_window=False),
    "gemma2": _case("gemma2", query_pre_attn_scalar=20),
    "gemma3": _case("gemma3", query_pre_attn_scalar=20, num_hidden_layers=7, without=["layer_types"]),
    "gemma4": _case("gemma4"),
    "gemma4_moe": _case("gemma4_moe"),
    "phi3": _case("phi3"),
    "phi4_mini": _case("phi4_mini"),
    "granite": _case("granite", without=["head_dim"]),
    "olmo2": _case("olmo2"),
    "olmo3": _case("olmo3"),
    "glm": _case("glm", head_dim=12, rms_norm_eps=1e-5, seq_length=512),
    "glm4": _case("glm4"),
    "gpt2": _case("gpt2", scale_attn_by_inverse_layer_idx=False, n_ctx=512),
    "gpt_oss": _case("gpt_oss", swiglu_limit=7.0, rope_parameters=_YARN | {"truncate": False}),
    "deepseek_v2_lite": _case("deepseek_v2_lite"),
    "deepseek_v2": _case("deepseek_v2"),
    "deepseek_v3": _case("deepseek_v3"),
    "glm4_moe": _case("glm4_moe")._replace(edit=add_deepseek_mtp_head),
    "glm4_moe_lite": _case("glm4_moe_lite", without=["mlp_layer_types"])._replace(edit=add_deepseek_mtp_head),
    "minicpm3": _case("minicpm3", rope_parameters=_SHORT_ROPE, without=["scale_emb", "scale_depth", "dim_model_base"]),
    "muse_glimmer": _case("muse_glimmer", text_config=_MUSE)._replace(kind="AutoModelForImageTextToText"),
    "granitemoe": _case("granitemoe", without=["head_dim"]),
    "granitemoeshared": _case("granitemoeshared", without=["head_dim"]),
    "qwen2_moe": _case("qwen2_moe", use_sliding_window=False),
    "olmoe": _case("olmoe"),
    "seed_oss": _case("seed_oss"),
    "gemma": _case("gemma"),
    "phi": _case("phi", **_PHI2, tie_word_embeddings=False, without=["qk_layernorm", "num_key_value_heads"]),
    "stablelm": _case("stablelm"),
    "stablelm_12b": _case("stablelm_12b", qk_layernorm=False),  # the converter fails on those norms
    "lfm2": _case("lfm2", conv_bias=False),
    "lfm2_moe": _case("lfm2_moe", routed_scaling_factor=1.0),
    "lfm3": _case("lfm3"),
    "granite4": _granite4("granite4", **_GRANITE4),
    "granite4_dense": _granite4("granite4_dense", **_GRANITE4, position_embedding_type="nope"),
    "nemotron_h": _nemotron_h("nemotron_h", _EXPERT_KEYS, without=["time_step_limit"]),
    "nemotron_h_moe": _nemotron_h("nemotron_h_moe", routed_scaling_factor=2.5),
    "qwen4_exp": _as_published(_case("qwen4_exp", _NO_MTP, **_QWEN4), "layer_types"),
}
CASES |= {
    "llama_fused": _case("llama", "--fuse-qkv", hidden_act="silu", attention_bias=True, mlp_bias=True),
    "qwen3_5_moe_fused": _case("qwen3_5_moe", _NO_MTP, "--fuse-qkv", "--fuse-gate-up-exps"),
    "gemma2_27b": _case("gemma2", query_pre_attn_scalar=12, num_hidden_layers=46),
    "gemma3_27b": _case("gemma3", query_pre_attn_scalar=12, num_hidden_layers=62, without=["layer_types"]),
    "granite4_no_mamba": _granite4("granite4_dense", **_NO_MAMBA, shared_intermediate_size=100),
    "granite4_moe_no_mamba": _granite4("granite4", **_NO_MAMBA),
    "glm4_mrope": _case("glm4", rope_parameters=_MROPE["rope_parameters"] | {"partial_rotary_factor": 0.6}),
    "gemma3_vision": _wrapped("gemma3", CASES["gemma3"], _VISION),
    "gemma4_vision": _wrapped("gemma4", CASES["gemma4"], None),
    "mistral3": _wrapped("mistral3", CASES["mistral"], _VISION),
    "qwen2_5_vl": _wrapped("qwen2_5_vl", _case("qwen2", use_sliding_window=False, **_MROPE), _QWEN_VISION),
    "qwen3_vl": _wrapped("qwen3_vl", _case("qwen3", **_MROPE), _QWEN_VISION),
    "qwen3_5_vision": _wrapped("qwen3_5", _case("qwen3_5", _NO_MTP), _QWEN_VISION),
    "qwen3_vl_moe": _wrapped("qwen3_vl_moe", _case("qwen3_moe", mlp_only_layers=[], **_MROPE), _QWEN_VISION)._replace(
        edit=_store_experts_inputs_first
    ),
}


def resized(case, **sizes):
    """With those of the sizes that its config has."""
    if text := case.config.get("text_config"):
        return case._replace(config=case.config | {"text_config": resized(case._replace(config=text), **sizes).config})
    return case._replace(config=case.config | {key: size for key, size in sizes.items() if case.config.get(key)})


def save_case(folder, case):
    checkpoints.save_random(folder, case.model_type, case.config, kind=case.kind)
    _write_vocabulary(folder, case.model_type, case.config.get("text_config", case.config)["vocab_size"])
    if case.model_type.startswith("gemma4"):  # spelled as published, which any version of transformers reads
        config = json.loads((folder / "config.json").read_text())
        text, given = config.get("text_config", config), case.config.get("text_config", case.config)
        del text["per_layer_config"]
        text |= {key: value for key, value in given.items() if "global" in key}
        (folder / "config.json").write_text(json.dumps(config))
    case.edit(folder)
    return folder


def save_mxfp4_twin(folder, twin):
    """Gives gpt-oss experts that MXFP4 holds exactly, and stores them so in the twin, as OpenAI does."""
    import torch

    torch.manual_seed(0)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    floats = safetensors.torch.load_file(folder / "model.safetensors")
    packed = dict(floats)
    for name in [name for name in floats if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        exponents = torch.randint(-5, -3, codes.shape[:-1])
        packed[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        packed[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        values = torch.cat([magnitudes, -magnitudes])[codes.long()] * 2.0 ** exponents[..., None]
        floats[name] = values.flatten(2).mT.contiguous().bfloat16()
    checkpoints.copy(folder, twin)
    checkpoints.edit_json(twin / "config.json", quantization_config={"quant_method": "mxfp4"})
    for place, tensors in ((folder, floats), (twin, packed)):
        safetensors.torch.save_file(tensors, place / "model.safetensors", {"format": "pt"})
    return twin


def save_twin_with_stacked_norms(folder, twin):
    """Stacks StableLM's norms for each head, as the converter did before it began to fail on them."""
    import torch

    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for stem in {name.partition(".norms.")[0] for name in tensors if ".norms." in name}:
        heads = sum(name.startswith(f"{stem}.norms.") for name in tensors)
        tensors[f"{stem}.weight"] = torch.stack([tensors.pop(f"{stem}.norms.{head}.weight") for head in range(heads)])
    safetensors.torch.save_file(tensors, checkpoints.copy(folder, twin) / "model.safetensors", {"format": "pt"})
    return twin


def save_fp8_table_twin(folder, twin):
    """Gives Qwen4 an n-gram table that FP8 holds exactly, and stores it so in the twin, with a scale."""
    import torch

    scale, floats = 0.125, safetensors.torch.load_file(folder / "model.safetensors")
    codes = {name: (value / scale).to(torch.float8_e4m3fn) for name, value in floats.items() if ".shard_" in name}
    floats |= {name: value.bfloat16() * scale for name, value in codes.items()}
    codes[min(codes).partition(".shard_")[0] + ".weight_scale"] = torch.tensor([scale])
    checkpoints.copy(folder / _PUBLISHED, twin)
    checkpoints.edit_json(twin / "config.json", quantization_config={"quant_method": "fp8"})
    for place, tensors in ((folder, floats), (twin, floats | codes)):
        safetensors.torch.save_file(tensors, place / "model.safetensors", {"format": "pt"})
    return twin


def convert(jobs):
    """Each job is a folder with a model or an adapter, the file to make of it, its type, and more flags."""
    commands = []
    for folder, path, *rest in jobs:
        script = "convert_lora_to_gguf.py" if (folder / "adapter_config.json").exists() else "convert_hf_to_gguf.py"
        source = folder / _PUBLISHED if (folder / _PUBLISHED).exists() else folder
        commands.append([script, source, "--outfile", path, "--outtype", *rest])
    runner = [sys.executable, "-P", Path(__file__).with_name("run_converter.py"), llama_cpp.SOURCE]
    done = subprocess.run(runner, input=json.dumps(commands, default=str), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]


def quantize(source, path, kind):
    """The packaged quantizer is older than the converter, and needs help with two architectures."""
    architecture, flags = read_gguf(source).metadata["general.architecture"], []
    if architecture == "nemotron_h_moe":  # it wants a key that the converter no longer writes
        flags = ["--override-kv", f"{architecture}.attention.layer_norm_rms_epsilon=float:1e-5"]
    if architecture == "qwen4exp":  # it does not know the name, so the file borrows one of the same length
        source = _with_bytes_replaced(source, path.with_suffix(".renamed"), b"qwen4exp", b"qwen3moe")
        # Newer quantizers leave these in floats.
        flags = ["--tensor-type", "indexer=bf16", "--tensor-type", "ple_conv1d=f16"]
    command = [llama_cpp.QUANTIZER, "--allow-requantize", *flags, source, path, kind, "1"]
    done = subprocess.run(command, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    if architecture == "qwen4exp":
        _with_bytes_replaced(path, path, b"qwen3moe", b"qwen4exp")
    return path


def _with_bytes_replaced(source, path, old, new):
    path.write_bytes(source.read_bytes().replace(old, new))
    return path


def _write_vocabulary(folder, model_type, size):
    """A few letters, in the kind of file that the converter wants for the family."""
    import sentencepiece
    import tokenizers

    special = ["<unk>", "<s>", "<|endoftext|>", "<|user|>"]
    special += ["[gMASK]", "<|observation|>"] if model_type.startswith("glm4_moe") else []
    tokens = [*special, *string.ascii_lowercase, "ab", *map(str, range(size))][:size]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    is_gemma4 = model_type.startswith("gemma4")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")], byte_fallback=is_gemma4))
    tokenizer.add_special_tokens(special)
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"unk_token": special[0], "bos_token": special[1], "eos_token": special[2], "pad_token": special[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    if model_type.startswith(("gemma", "phi3", "minicpm3", "mistral", "ministral", "mixtral")) and not is_gemma4:
        model = io.BytesIO()
        options = {"model_type": "bpe", "vocab_size": 36, "minloglevel": 2}
        lines = iter([string.ascii_lowercase])
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
        (folder / "tokenizer.model").write_bytes(model.getvalue())
