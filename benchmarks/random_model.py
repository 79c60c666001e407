#!/usr/bin/env python3
"""Saves a checkpoint with random weights at a real model's shapes. It needs transformers, and setup.sh runs it."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_QWEN3 = {"vocab_size": 151936, "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
SHAPES = {
    "qwen3-0.6B": ("qwen3", _QWEN3 | {"num_hidden_layers": 28, "head_dim": 128, "intermediate_size": 3072}),
    "qwen3.5-0.8B": (
        "qwen3_5_text",
        {"vocab_size": 248320, "hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 3584}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
        | {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}},
    ),
    "qwen3-4B": (
        "qwen3",
        _QWEN3
        | {"num_hidden_layers": 36, "hidden_size": 2560, "num_attention_heads": 32, "head_dim": 128}
        | {"intermediate_size": 9728, "max_position_embeddings": 40960},
    ),
    "qwen3-8B": (
        "qwen3",
        _QWEN3
        | {"num_hidden_layers": 36, "hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128}
        | {"intermediate_size": 12288, "max_position_embeddings": 40960, "tie_word_embeddings": False},
    ),
    # Qwen3-MoE at the sizes of Granite 3's smallest mixture, with Qwen's vocabulary.
    "moe-1.4B": (
        "qwen3_moe",
        _QWEN3
        | {"num_hidden_layers": 24, "head_dim": 64, "num_experts": 32, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 512, "norm_topk_prob": True},
    ),
    "lfm2-1.2B": (
        "lfm2",
        {"hidden_size": 2048, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_ff_dim": 12288},
    ),
    "granite-4.0-h-1b": (
        "granitemoehybrid",
        {"vocab_size": 100352, "hidden_size": 1536, "num_hidden_layers": 40, "max_position_embeddings": 131072}
        | {"layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(40)]}
        | {"num_attention_heads": 12, "num_key_value_heads": 4, "mamba_n_heads": 48, "mamba_d_state": 128}
        | {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "intermediate_size": 4096,
            "shared_intermediate_size": 4096,
        },
    ),
    # Qwen3.8-Flash-Next with 4 of its 48 layers, 128 of its 512 experts, and a smaller vocabulary and n-gram table.
    "qwen4-cut": (
        "qwen4_exp_text",
        {"vocab_size": 49152, "hidden_size": 2560, "num_hidden_layers": 4, "max_position_embeddings": 262144}
        | {"num_attention_heads": 24, "linear_num_value_heads": 48, "output_gate_type": "sigmoid"}
        | {"num_experts": 128, "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
        | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
        | {"indexer_budget": 2048, "indexer_compress_ratio": 4, "tie_word_embeddings": False}
        | {"ple_layer_ids": [2], "ngram_vocab_size_base": 100_000, "split_ngram_parts": 128}
        | {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}},
    ),
}


def save_byte_tokenizer(folder: Path) -> None:
    """A token for each byte, for machines that cannot reach the Hub."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def build(shape: str, device: str = "cpu") -> "PreTrainedModel":
    import torch
    import transformers

    model_type, sizes = SHAPES[shape]
    config = transformers.AutoConfig.for_model(model_type, **{"tie_word_embeddings": True, "eos_token_id": 2} | sizes)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    build(args.shape).save_pretrained(args.folder)
    if SHAPES[args.shape][0] == "granitemoehybrid":
        # For a model_type that it knows, transformers respells layer_types, and llama.cpp's converter misreads that.
        path = args.folder / "config.json"
        published = {"layer_types": SHAPES[args.shape][1]["layer_types"], "model_type": "granite4"}
        path.write_text(json.dumps(json.loads(path.read_text()) | published))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir=args.folder)


if __name__ == "__main__":
    main()
