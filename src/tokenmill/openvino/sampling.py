"""Turns a request's sampling fields into those of genai's GenerationConfig."""

import secrets
from hashlib import blake2b
from typing import Any

from tokenmill.backends.backend import Sampling
from tokenmill.engine.request import Request
from tokenmill.openvino.plan import Plan

NEUTRAL_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def generation_config(request: Request, index: int, plan: Plan) -> dict[str, Any]:
    """Returns OpenVINO's settings for one choice, or for a whole beam search. Stop strings are left to us."""
    params, ending_ids = request.params, set(request.ending_token_ids)
    max_tokens = max(request.max_new_tokens(plan.limits.max_model_len), 1)
    config: dict[str, Any] = {"max_new_tokens": max_tokens, "ignore_eos": not ending_ids}
    if ending_ids:  # without an eos_token_id, genai would add the model's own
        config |= {"stop_token_ids": ending_ids, "eos_token_id": min(ending_ids)}
        config["min_new_tokens"] = min(params.min_tokens, max_tokens)
    if params.best_of > 1:
        beams = {"num_beams": params.best_of, "num_return_sequences": params.n}
        return config | beams | {"length_penalty": params.length_penalty}
    config |= {field: getattr(params, field) or neutral for field, neutral in NEUTRAL_PENALTIES.items()}
    config["logprobs"] = int(params.logprobs is not None)
    return config | _sampling(request, index, plan) | _drafting(request, plan)


def _sampling(request: Request, index: int, plan: Plan) -> dict[str, Any]:
    seed = secrets.randbits(64) if request.params.seed is None else request.params.seed
    sampling = Sampling.of(request.params, seed, index)
    if not sampling.temperature or sampling.min_p == 1 or sampling.top_k == 1:
        return {}
    choice_seed = int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=4).digest())  # genai keeps 32 bits
    config = {"do_sample": True, "rng_seed": choice_seed, "temperature": sampling.temperature}
    config |= {"top_p": sampling.top_p, "min_p": sampling.min_p}
    return config | ({"top_k": sampling.top_k} if 0 < sampling.top_k < plan.limits.vocab_size else {})


def _drafting(request: Request, plan: Plan) -> dict[str, Any]:
    if not (speculation := plan.speculation):
        return {}
    params = request.params
    if params.assistant_confidence_threshold:  # genai takes this or a count
        return {"assistant_confidence_threshold": params.assistant_confidence_threshold}
    wanted = speculation.max_tokens if params.num_assistant_tokens is None else params.num_assistant_tokens
    config = {"num_assistant_tokens": max(min(wanted, speculation.max_tokens), 1)}
    if speculation.method == "ngram":
        config["max_ngram_size"] = min(params.max_ngram_size or speculation.lookup_max, speculation.lookup_max)
    return config
