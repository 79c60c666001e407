"""Builds a checkpoint's model, and checks that its family has used all that the checkpoint says."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.opening import precheck_model
from tokenmill.checkpoint.pooling import PoolingConfig
from tokenmill.checkpoint.tensors import Tensors
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import (
    llama,
)
from tokenmill.models.family import Family, ImageSettings
from tokenmill.models.pooling import Pooler, build_trunk_and_pooler
from tokenmill.models.registry import architectures_of, find_family, text_config
from tokenmill.models.scope import Scope
from tokenmill.models.vision.registry import TOWERS
from tokenmill.models.vision.tower import Tower

logger = logging.getLogger(__name__)

# These keys change the maths in some family, except at the values listed. A family that has not read one of them
# does not implement it.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "dual_chunk_attention_config", "index_topk"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "num_kv_shared_layers"), (0,)),
    **dict.fromkeys(("alibi", "use_qk_norm", "qk_layernorm", "qk_layer_norms", "rope_interleaved"), (False,)),
    **dict.fromkeys(("add_cross_attention", "use_parallel_residual", "parallel_attn"), (False,)),
    **dict.fromkeys(
        ("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"), (1,)
    ),
    **dict.fromkeys(("attention_multiplier", "scale_depth", "no_rope_layers", "per_layer_config"), ({},)),
    "use_bidirectional_attention": (False, "vision"),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "is_causal": (True,),
}
# A text model has no use for cached frequencies, other modalities, or MTP heads.
NOT_FOR_TEXT = re.compile(r"\.inv_freq$|vis(ion|ual)|audio|projector|connector|image_newline|(^|\.)mtp\.")
_NOT_FOR_POOLING = re.compile(r"(^|\.)(cls|lm_head|pooler|head|decoder|classifier|score)\.")  # heads for other tasks


def build_pooling_model(checkpoint: Checkpoint, pooling: PoolingConfig) -> tuple[Decoder, Pooler]:
    if not pooling.label_tokens:  # the LM head is built only to be cut off, and the checkpoint may lack it
        tied = checkpoint.config.with_values({"tie_word_embeddings": True})
        checkpoint = replace(checkpoint, config=tied)
    checkpoint.tensors.unused -= {name for name in checkpoint.tensors.unused if _NOT_FOR_POOLING.search(name)}
    with _family_of(checkpoint, None, pools=True) as family:
        return build_trunk_and_pooler(family, pooling)


def build_model(checkpoint: Checkpoint, images: ImageSettings | None = None) -> Decoder:
    with _family_of(checkpoint, images) as family:
        return family.build()


def build_model_with_mtp(checkpoint: Checkpoint, images: ImageSettings | None = None) -> tuple[Decoder, Decoder]:
    with _family_of(checkpoint, images) as family:
        return family.build_with_mtp()


def has_mtp_head(checkpoint: Checkpoint) -> bool:
    config = text_config(checkpoint.config)
    return find_family(config)(config, Scope(checkpoint.tensors)).has_mtp_head


def check_architecture(config: Config) -> None:
    """Raises if the config alone shows that the model cannot run."""
    text = text_config(config)
    find_family(text)(text, Scope(Tensors(config.source, {}))).check_config()


def check_runnable(path: Path) -> None:
    """Refuses a model that cannot run, before its weights are downloaded."""
    precheck_model(path, check_architecture)


def name_of_processor(config: Config) -> str | None:
    """Returns the name of the model's image processor, or None if its images are not supported."""
    return next((TOWERS[name][0] for name in architectures_of(config) if name in TOWERS), None)


def build_tower(checkpoint: Checkpoint) -> Tower:
    config, weights = text_config(checkpoint.config), Scope(checkpoint.tensors)
    tower_class = next(TOWERS[name][1] for name in architectures_of(checkpoint.config) if name in TOWERS)
    return tower_class(checkpoint.config, weights, find_family(config)(config, weights).config.size("hidden_size"))


@contextmanager
def _family_of(checkpoint: Checkpoint, images: ImageSettings | None, *, pools: bool = False) -> Iterator[Family]:
    """Yields the checkpoint's family, and then checks that building it has used every setting and tensor."""
    config = text_config(checkpoint.config)
    family = find_family(config)(config, Scope(checkpoint.tensors))
    family.images = images
    if family.is_encoder and not pools:
        config.fail(
            f"{architectures_of(config)[0]} is an encoder, which cannot generate text; use it to embed or score"
        )
    if images and not isinstance(family, llama.Llama):
        config.fail("this text model cannot read images; use `language_model_only`")
    yield family
    for key, neutral in _NEUTRAL_VALUES.items():
        if key not in config.asked and key in config and config.get(key) not in neutral:
            config.fail(f"{key} is not supported for this architecture")
    mtp_prefix = f"model.layers.{config.get('num_hidden_layers')}." if config.get("num_nextn_predict_layers") else ()
    unused = [name for name in checkpoint.tensors.unused if not NOT_FOR_TEXT.search(name)]
    unused = [name for name in unused if not name.startswith(mtp_prefix)]
    if unused:
        logger.warning("the config gives no use to %d of the tensors, such as %r", len(unused), min(unused))
