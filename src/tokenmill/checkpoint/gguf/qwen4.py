"""Translates what Qwen4 adds to Qwen3.5: hyper-connections, the indexer and the n-gram table."""

from dataclasses import replace

import numpy as np

from tokenmill import validation
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.gguf import special_cases
from tokenmill.checkpoint.gguf.model import GgufModel
from tokenmill.checkpoint.tensors import Bytes, Rows, StoredTensor

_TABLE = "per_layer_token_embd"
_PUBLISHED_COMPRESS_RATIO = 4


def qwen4(model: GgufModel) -> None:
    model.config["output_gate_type"] = "sigmoid"
    _hyper_connections(model)
    _indexer(model)
    _ngram_embeddings(model)


def _hyper_connections(model: GgufModel) -> None:
    streams = model.config["hc_count"] = model.keys.size("hyper_connection.count")
    model.config["hc_lowrank"] = model.keys.size("hyper_connection.low_rank")
    for stem in ("hc_attn", "hc_ffn"):
        for name in model.named(f"{stem}_down_inject"):
            model.unfuse(name, **{f"{stem}_down": None, f"{stem}_inject": streams})


def _indexer(model: GgufModel) -> None:
    keys, config = model.keys, model.config
    config["indexer_n_heads"] = keys.size("attention.indexer.head_count")
    config["indexer_head_dim"] = keys.size("attention.indexer.key_length")
    config["indexer_budget"] = keys.size("attention.indexer.top_k")
    ratios = set(model.by_layer("attention.compress_ratios", 0, low=0)) - {0}
    if len(ratios) > 1:
        model.refuse("attention.compress_ratios that differs between layers")
    # The converter writes only zeros if its version of transformers has a newer name for these layers.
    config["indexer_compress_ratio"] = max(ratios, default=_PUBLISHED_COMPRESS_RATIO)


def _ngram_embeddings(model: GgufModel) -> None:
    keys, config, tensors = model.keys, model.config, model.tensors
    if not (layers := keys.token_ids("ple.layers")):
        return
    if len(layers) > 1:  # the file has room for only one table
        model.refuse("ple.layers with more than one layer")
    length, heads_per_ngram = keys.size("ple.ngram_size", low=2), keys.size("ple.heads_per_ngram")
    heads = (length - 1) * heads_per_ngram
    config |= {"ple_layer_ids": [layers[0] + 1], "ngram_size": length, "heads_per_ngram": heads_per_ngram}
    config["ple_conv_kernel_size"] = keys.size("ple.conv_kernel")
    config["ple_embed_dim"] = heads * keys.size("embedding_length_per_layer_input")
    config["ple_eos_token_id"] = keys.size("ple.eos_token_id", low=0)

    counts = {"layer_multipliers": length, "head_offsets": heads, "head_vocab_sizes": heads}
    constants = {name: _integers(model, f"ple.{name}", count) for name, count in counts.items()}
    if table := tensors.pop(f"{_TABLE}.weight", None):  # an MTP head is translated without it
        tensors[f"blk.{layers[0]}.ple_table.weight"] = _widened(model, table) if table.dtype == "f8_e4m3" else table
        tensors |= {f"blk.{layers[0]}.ple_{name}": tensor for name, tensor in constants.items()}
    for part in ("key", "query", "conv"):
        special_cases.subtract_one(model, f"ple_norm_{part}")
    special_cases.depthwise_kernels(model, "ple_conv1d")


def _widened(model: GgufModel, table: StoredTensor) -> StoredTensor:
    """Returns an FP8 table that gives floats, times its scale, for only the rows that are read."""
    values = np.arange(256, dtype=np.uint8).view(dtypes.numpy_type(table.dtype)).astype(np.float32)
    name = f"{_TABLE}.scale"
    if scale := model.tensors.get(name):
        if scale.shape != (1,):
            model.misshapen(name)
        values *= model.tensors.pop(name).to_float32()

    def read(rows: Rows) -> Bytes:
        return values.take(table.read(rows)).view(np.uint8)

    return replace(table, name=f"scaled({table.name})", dtype="f32", read=read, was_quantized=True)


def _integers(model: GgufModel, key: str, count: int) -> StoredTensor:
    """Returns a list from the metadata as a tensor of 64-bit integers."""
    values = model.keys.checked(validation.list_of, key, None, object, f"a list of {count} integers", count)
    with model.keys.blamed():
        column = np.array([[validation.integer(key, value, 0, 2**63 - 1)] for value in values], np.int64)
    return StoredTensor(key, "i64", (count,), (), lambda rows: column[rows].view(np.uint8))
