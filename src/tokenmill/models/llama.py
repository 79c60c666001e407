"""Llama, and the models that share its architecture, such as SmolLM2."""

from tokenmill.backends.ops import PagedKv
from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import Attention, DecoderLayer, GatedMlp, Scope
from tokenmill.models.decoder import Decoder
from tokenmill.models.rope import Rope


def build(config: Config, weights: Scope) -> Decoder:
    width = config.size("hidden_size")
    depth = config.size("num_hidden_layers")
    mlp_width = config.size("intermediate_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", width // heads)
    epsilon = config.positive("rms_norm_eps", 1e-6)
    attention_bias = config.flag("attention_bias", False)
    mlp_bias = config.flag("mlp_bias", False)
    config.choice("hidden_act", ("silu", "swish"), "silu")
    if heads % kv_heads:
        config.fail(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
    if config.flag("rope_interleaved", False):
        config.fail("rope_interleaved is not supported for this architecture")

    body = weights / "model"

    def layer(index: int) -> DecoderLayer:
        scope = body / f"layers.{index}"
        attention, mlp = scope / "self_attn", scope / "mlp"
        return DecoderLayer(
            scope.rms_norm("input_layernorm", width, epsilon),
            Attention(
                attention.linear("q_proj", heads * head_dim, width, bias=attention_bias),
                attention.linear("k_proj", kv_heads * head_dim, width, bias=attention_bias),
                attention.linear("v_proj", kv_heads * head_dim, width, bias=attention_bias, sensitive=True),
                attention.linear("o_proj", width, heads * head_dim, bias=attention_bias),
                PagedKv(kv_heads, head_dim),
            ),
            scope.rms_norm("post_attention_layernorm", width, epsilon),
            GatedMlp(
                mlp.linear("gate_proj", mlp_width, width, bias=mlp_bias),
                mlp.linear("up_proj", mlp_width, width, bias=mlp_bias),
                mlp.linear("down_proj", width, mlp_width, bias=mlp_bias, sensitive=index == depth - 1),
            ),
        )

    embedding = body.linear("embed_tokens", config.size("vocab_size"), width, sensitive=True)
    return Decoder(
        embedding=embedding,
        layers=[layer(index) for index in range(depth)],
        rope=Rope.from_config(config, head_dim, config.size("max_position_embeddings", 2048)),
        norm=body.rms_norm("norm", width, epsilon),
        head=weights.head("lm_head", embedding, tied=config.flag("tie_word_embeddings", False)),
    )
