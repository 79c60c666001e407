"""Reads a LoRA adapter in GGUF, as llama.cpp's convert_lora_to_gguf.py writes it, under PEFT's names."""

import logging
import re
from pathlib import Path

import numpy as np

from tokenmill import validation
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf import special_cases
from tokenmill.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.tensors import Floats, StoredTensor, tiled_heads, unpair

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<stem>\w+)\.weight\.lora_(?P<half>[ab])")
_BY_VALUE_HEAD = ("ssm_qkv.b", "attn_gate.b", "ssm_alpha.b", "ssm_beta.b", "ssm_out.a")


def read_gguf_adapter(path: Path, model: Config) -> tuple[dict[str, dict[str, StoredTensor]], float]:
    """Returns each module's lora_A and lora_B, and lora_alpha. The sizes of heads come from the model's config."""
    file = read_gguf(path)
    metadata = Config(str(path), file.metadata)
    if metadata.get("general.type") != "adapter":
        metadata.fail("its general.type is not adapter; give a file that convert_lora_to_gguf.py wrote")
    metadata.choice("adapter.type", ("lora",))
    if metadata.get("adapter.alora.invocation_tokens"):
        metadata.fail("activated LoRA (adapter.alora.invocation_tokens) is not supported; use a plain LoRA adapter")
    architecture = ARCHITECTURES[metadata.choice("general.architecture", ARCHITECTURES)]
    lora_alpha = metadata.checked(validation.number, "adapter.lora.alpha", 0, low=0, high=1e9)

    text_model = model.section("text_config") if "text_config" in model else model
    modules: dict[str, dict[str, StoredTensor]] = {}
    names, norms = {"attn_qkv": "self_attn.qkv_proj", **architecture.names}, []
    for tensor in file.tensors:
        if tensor.name.endswith("_norm.weight"):
            norms.append(tensor.name)
            continue
        match = _NAME.fullmatch(tensor.name)
        stem = match["stem"] if match else ""
        if stem == "attn_qkv" and "ssm_qkv" in names:
            stem = "ssm_qkv"
        if not match or stem not in names:
            metadata.fail(
                f"the tensor {tensor.name} is not supported, since it is no low-rank update of a layer "
                "outside the experts; merge this adapter into the model with llama-export-lora"
            )
        is_matrix = len(tensor.shape) == 2 and all(tensor.shape) and dtypes.is_readable(tensor.dtype)
        if not (is_matrix and np.isfinite(tensor.to_float32()).all()):
            metadata.fail(f"{tensor.name} is misshapen, or not all finite floats; convert the adapter again")
        module = f"{names['blk']}.{int(match['layer'])}.{names[stem]}" if match["layer"] else names[stem]
        values = _in_original_order(tensor, f"{stem}.{match['half']}", architecture, text_model)
        modules.setdefault(module, {})[f"lora_{match['half'].upper()}"] = StoredTensor.holding(values, tensor.name)
    if norms:
        logger.warning("%s: %d norms such as %s are not applied, as in llama.cpp", path, len(norms), norms[0])
    return modules, lora_alpha


def _in_original_order(tensor: StoredTensor, role: str, architecture: Architecture, model: Config) -> Floats:
    """Undoes the converter's reordering. A tensor of the wrong size is left for its layer to refuse."""
    if architecture.pairs_rotary_rows and role in ("attn_q.b", "attn_k.b"):
        head_dim = model.size("head_dim", model.size("hidden_size") // model.size("num_attention_heads"))
        if tensor.shape[0] % head_dim == 0:
            return unpair(tensor, head_dim).to_float32()
    values = tensor.to_float32()
    if role == "token_embd.a":  # it has a row for each token
        return values.T
    if architecture.special_case is special_cases.qwen3_5 and role in _BY_VALUE_HEAD:
        key_heads, heads = model.size("linear_num_key_heads"), model.size("linear_num_value_heads")
        head_dim = 1 if role in ("ssm_alpha.b", "ssm_beta.b") else model.size("linear_value_head_dim")
        axis = 1 if role == "ssm_out.a" else 0
        if values.shape[axis] >= heads * head_dim and heads % key_heads == 0:
            return values.take(np.argsort(tiled_heads(values.shape[axis], key_heads, heads, head_dim)), axis)
    return values
