"""Checkpoints to test with, and transformers as the reference for them."""

import json
import re
import shutil
import statistics
from copy import deepcopy

from tokenmill.checkpoint.hub.cache import fetch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 49152
# No size is a multiple of a tile.
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_random_llama(folder, dtype="bfloat16", max_shard_size="1GB", **config):
    return save_random(folder, "llama", TINY | config, dtype, max_shard_size)


def save_random(folder, *arguments, **keywords):
    save_weights(folder, *arguments, **keywords)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(fetch(SMOL) / name, folder)
    return folder


def save_weights(folder, model_type, config, dtype="bfloat16", max_shard_size="1GB", kind=None):
    """Weights are large enough that a wrong position or a dropped bias moves the logprobs."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(config))
    model = _auto_class(config, kind).from_config(config)
    for name, values in model.state_dict().items():
        if not values.is_floating_point():  # a hash's constants
            continue
        is_gain = re.search(r"(norm|ln_)\w*(\.\d+)?\.weight|scal(e|ar)$", name)
        neutral = values.mean().item() if is_gain else 0.0  # 1, or 0 where the norm adds that
        values.normal_(-2.0 if "A_log" in name else neutral, 1.0 if "sinks" in name else 0.2)
    as_published = model_type not in ("qwen3_vl_moe", "kimi_k25")  # which transformers fails to write
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size=max_shard_size, save_original_format=as_published
    )


def _auto_class(config, kind):
    """Without a kind, the class for text, or the one for images where the model has no other."""
    import transformers

    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return getattr(transformers, kind or ("AutoModelForCausalLM" if has_text_class else "AutoModelForImageTextToText"))


def copy(source, destination):
    return shutil.copytree(source, destination)


def edit_json(path, remove=(), **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: values[key] for key in values if key not in remove} | changes))


def reference_model(model, kind=None):
    import torch
    import transformers

    # Only its plainest attention has soft caps and sinks.
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    auto_class = _auto_class(transformers.AutoConfig.from_pretrained(model), kind)
    return auto_class.from_pretrained(model, dtype=torch.float32, **plain).eval()


def reference_logprobs(reference, ids):
    """[position, token]: the distribution of the token after each position."""
    import torch

    with torch.no_grad():
        return reference(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()


def worst_error(result, reference):
    """The largest difference from the reference, over every logprob of a prompt and its first choice."""
    output = result.outputs[0]
    expected = reference_logprobs(reference, result.prompt_token_ids + output.token_ids)
    rows = result.prompt_logprobs[1:] + output.logprobs
    assert len(rows) == len(expected) - 1
    return max(abs(entry.logprob - expected[i, token]) for i, row in enumerate(rows) for token, entry in row.items())


def median_difference(first, second):
    """Between two results' logprobs of the same prompt."""
    rows = zip(first.prompt_token_ids[1:], first.prompt_logprobs[1:], second.prompt_logprobs[1:], strict=True)
    return statistics.median(abs(a[token].logprob - b[token].logprob) for token, a, b in rows)
