"""Builds Qwen4, which adds hyper-connections, sparse attention and hashed n-gram embeddings to Qwen3.5."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from tokenmill.backends.ops import MAX_NGRAM, Activation, Convolution, DiskTable, Linear, Norm, PagedKv
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.models.blocks import Block, Send
from tokenmill.models.families.llama import FULL
from tokenmill.models.families.mtp import MtpNames
from tokenmill.models.families.qwen_hybrid import Qwen35, Qwen35Moe
from tokenmill.models.family import ACTIVATIONS, require_multiple, sizes
from tokenmill.models.hyper_connections import (
    AddNgramEmbeddings,
    AddToReceivedStreams,
    HyperResidual,
    MixStreams,
    Repeat,
)
from tokenmill.models.mixers import Attention, Indexer
from tokenmill.models.ngram_hashing import NgramHash
from tokenmill.models.recurrent import read_convolution
from tokenmill.models.scope import Scope

_COMPRESS_RATIOS = (2, 4, 8, 16)  # a group of tokens must lie within a block of the cache
_GATES = ACTIVATIONS | {"sigmoid": Activation("sigmoid")}


class Qwen4(Qwen35):
    defaults = {"hc_count": 4, "hc_lowrank": 320, "num_key_value_heads": 2, "indexer_n_heads": 16}
    defaults |= {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
    defaults |= {"ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8, "partial_rotary_factor": None}
    defaults |= sizes(vocab=248320, hidden=2048, intermediate=12288, layers=40, heads=16)
    last_norm = "hyper_connection_mixer.hc_norm"
    layer_type_aliases = dict.fromkeys(("indexed_attention", "qwen_sparse_attention"), FULL)
    mtp_projection = "fc_hidden"

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        self.streams = self.config.size("hc_count", low=2, high=64)
        for number in self.config.token_ids("ple_layer_ids"):
            if not 1 <= number <= self.depth or self.layer_type(number - 1) == FULL:
                self.config.fail(
                    f"ple_layer_ids has {number}; each must be a layer of linear attention, counted from 1"
                )

    def before_layers(self) -> Block:
        return Repeat(self.streams)

    def layer(self, scope: Scope, index: int) -> list[Block]:
        has_ngrams = index + 1 in self.config.token_ids("ple_layer_ids")
        return [
            self._ngram_embeddings(scope / "ple") if has_ngrams else None,
            self._residual(scope / "attn_hyper_connection", self.mixer(scope, index)),
            self._residual(scope / "mlp_hyper_connection", self.mlp(scope, index)),
        ]

    def before_head(self, scope: Scope, norm_name: str) -> Block:
        return self._mix(scope / "hyper_connection_mixer")

    def gate_activation(self) -> Activation:
        return _GATES[self.config.choice("output_gate_type", ("silu", "swish", "sigmoid"), "silu")]

    def attention(self, scope: Scope, index: int) -> Attention:
        attention, config = super().attention(scope, index), self.config
        config.size("indexer_kv_heads", 1, high=1)
        scope, heads, dim = scope / "indexer", config.size("indexer_n_heads"), config.size("indexer_head_dim")
        ratio, budget = config.size("indexer_compress_ratio"), config.size("indexer_budget")
        if ratio not in _COMPRESS_RATIOS:
            config.fail(
                f"indexer_compress_ratio is {ratio}; only {', '.join(map(str, _COMPRESS_RATIOS))} are supported"
            )
        require_multiple(config, "indexer_budget", budget, "indexer_compress_ratio", ratio)
        if attention.rope is None or 2 * attention.rope.pairs > dim:
            config.fail(f"indexer_head_dim ({dim}) is less than the dimensions that RoPE rotates")
        layers = scope.fused("index_qk_proj", {"q_proj": heads * dim, "k_proj": dim}, self.width)
        query, key = (replace(layer, precision="sensitive") for layer in layers)
        norms = self.norm(scope, "q_layernorm", dim), self.norm(scope, "k_layernorm", dim)
        mean, cache = _fixed_convolution(dim, [1 / ratio] * ratio), PagedKv(1, dim, compress_ratio=ratio)
        return replace(attention, indexer=Indexer(query, key, *norms, mean, self._group_start, cache, budget // ratio))

    def mtp_inputs(self, names: MtpNames) -> tuple[Block, ...]:
        scope, width = names.scope, self.width
        if names.projection == self.mtp_projection:
            embedding, hidden = (
                scope.linear(name, width, width, "sensitive") for name in ("fc_embedding", "fc_hidden")
            )
        else:  # GGUF has the two side by side
            both = scope.tensor(f"{names.projection}.weight", width, 2 * width)
            embedding, hidden = (
                Linear(both.select_columns(half), None, "sensitive") for half in np.arange(2 * width).reshape(2, -1)
            )
        from_embedding = self.norm(scope, names.embedding_norm), embedding
        return (
            AddToReceivedStreams(from_embedding, self._stream_norm(scope, names.hidden_norm), hidden, self.streams),
        )

    def with_send(self, before_head: Block, send: Send) -> tuple[Block, ...]:
        return send, before_head

    @cached_property
    def _group_start(self) -> Convolution:
        rope, ratio = self.rope(0), self.config.size("indexer_compress_ratio")
        return _fixed_convolution(2 * rope.pairs if rope else 0, [1.0] + [0.0] * (ratio - 1))

    def _stream_norm(self, scope: Scope, name: str) -> Norm:
        return replace(self.norm(scope, name, self.streams * self.width), width=self.width)

    def _mix(self, scope: Scope) -> MixStreams:
        rank, width = self.config.size("hc_lowrank"), self.streams * self.width
        down = scope.linear("input_mix_weight_down", rank, width, "sensitive")
        up = scope.linear("input_mix_weight_up", width, rank, "sensitive")
        return MixStreams(self._stream_norm(scope, "hc_norm"), down, up, self.streams)

    def _residual(self, scope: Scope, block: Block) -> HyperResidual:
        injection = scope.linear("block_inject_weight", self.streams, self.streams * self.width, "exact")
        return HyperResidual(self._mix(scope), injection, block)

    def _ngram_embeddings(self, scope: Scope) -> AddNgramEmbeddings:
        config, width = self.config, self.streams * self.width
        length = config.size("ngram_size", low=2, high=MAX_NGRAM)
        table = self._ngram_table(scope / "ple_embedding", length)
        return AddNgramEmbeddings(
            table,
            scope.linear("key_proj", width, table.width),
            scope.linear("value_proj", self.width, table.width, "sensitive"),
            self._stream_norm(scope, "norm_key"),
            self._stream_norm(scope, "norm_query"),
            self._stream_norm(scope, "norm_conv"),
            read_convolution(scope / "conv1d", width, config, "ple_conv_kernel_size", dilation=length),
            self.streams,
        )

    def _ngram_table(self, scope: Scope, length: int) -> DiskTable:
        config = self.config
        heads, width = (length - 1) * config.size("heads_per_ngram"), config.size("ple_embed_dim", self.width)
        require_multiple(config, "ple_embed_dim", width, "the n-grams' heads", heads)
        if not (ends := config.token_ids("ple_eos_token_id") or config.token_ids("eos_token_id")):
            config.fail("eos_token_id is missing, and the n-grams start from it; add it")
        num_rows = (scope.shape_of("ngram_embedding.weight") or (0,))[0]
        weight = scope.tensor("ngram_embedding.weight", num_rows, width // heads)
        counts, offsets = (scope.integers(f"ngram_heads_{name}", heads) for name in ("vocab_sizes", "offsets"))
        if counts.min() < 1 or offsets.min() < 0 or (counts > num_rows - offsets).any():
            config.fail(f"the n-grams' heads reach past the {num_rows} rows of their table; download the model again")
        return DiskTable(
            weight, heads, NgramHash(scope.integers("layer_multipliers", length), counts, offsets, ends[0])
        )


class Qwen4Moe(Qwen4, Qwen35Moe):
    defaults = {"indexer_n_heads": 4, "num_experts": 512, "num_experts_per_tok": 10}


class Qwen4Exp(Qwen4Moe):
    """Builds Qwen3.8-Flash-Next, whose config must describe its indexer."""

    defaults = dict.fromkeys(("indexer_n_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio"))


def _fixed_convolution(channels: int, taps: list[float]) -> Convolution:
    return Convolution(StoredTensor.holding(np.tile(np.array(taps, np.float32), (channels, 1, 1))))
