"""Builds MiniCPM3, which has latent attention, and scales its embeddings, residual branches and logits."""

from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import Block, scaled
from tokenmill.models.families.deepseek import WithLatentAttention
from tokenmill.models.family import sizes
from tokenmill.models.scope import Scope


class MiniCpm3(WithLatentAttention):
    defaults = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    defaults |= {"kv_lora_rank": 256, "q_lora_rank": 768, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32}
    defaults |= {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256, "rope_interleave": False}
    defaults |= sizes(vocab=73448, hidden=2560, intermediate=6400, layers=62, heads=40)

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        self.residual_scale = self.config.positive("scale_depth", self.depth**0.5) / self.depth**0.5

    def after_embedding(self) -> Block:
        return scaled(self.config.positive("scale_emb"))

    def after_head(self) -> Block:
        return scaled(self.config.positive("dim_model_base", self.width) / self.width)
