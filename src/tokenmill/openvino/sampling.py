"""Checks a request against what OpenVINO can do, and turns its sampling fields into OpenVINO's."""

import secrets
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NoReturn

from tokenmill.engine.request import Request
from tokenmill.errors import ContextLengthError, InvalidInputError
from tokenmill.openvino.plan import Plan
from tokenmill.sampling_params import extra_samplers_in

_GREEDY_BELOW = 1e-5
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


@dataclass(frozen=True)
class OpenVinoRequest(Request):
    """Holds a request that has been checked against what OpenVINO can do."""

    prompt_text: str | None = None  # if it came as text, since a vision pipeline takes no ids
    structural_tags: str | None = None  # in place of `grammar`, since OpenVINO enforces its own


def check_request(request: Request, plan: Plan) -> None:
    params = request.params
    if params.prompt_logprobs is not None:
        _refuse("prompt_logprobs", "is not supported")
    if params.logprobs is not None:
        _check_logprobs(request, plan)
    for field in ("logit_bias", "bad_words", *extra_samplers_in(params)):
        if getattr(params, field):
            _refuse(field, "is not supported")
    has_penalty = any((getattr(params, field) or neutral) != neutral for field, neutral in _PENALTIES.items())
    if has_penalty and params.repeat_last_n not in (None, -1):
        _refuse("repeat_last_n", "is not supported", "set it to -1")
    if request.logits_processor:
        _refuse("logits_processor", "is not supported")
    if request.grammar and plan.speculation:
        _refuse("structured_outputs" if params.structured_outputs else "tools", "cannot be enforced under speculation")
    if request.thinking_budget:
        _refuse("reasoning_effort", "sets a limit on reasoning, which cannot be enforced", "use none or high")
    if params.best_of > 1:
        _check_beam_search(request, plan)
    if (limit := plan.npu_prompt_tokens) and (length := len(request.prompt_token_ids)) > limit:
        cause = f"came to {length} tokens, and the NPU takes {limit}"
        raise ContextLengthError(
            "prompt", cause, "shorten it, or raise `max_prompt_len`", num_tokens=length, limit=limit
        )


def _check_logprobs(request: Request, plan: Plan) -> None:
    if not plan.model.scheduler or plan.speculation or request.params.best_of > 1:
        _refuse("logprobs", "needs continuous batching without speculation or beams")
    if (request.params.logprobs or 0) > 1:
        _refuse("logprobs", "can be had for the chosen token alone", "ask for no more than 1")


def _check_beam_search(request: Request, plan: Plan) -> None:
    params = request.params
    if plan.npu_prompt_tokens or plan.speculation:
        _refuse("best_of", "cannot be used on an NPU or with speculation")
    if plan.model.has_vision and not plan.model.scheduler:  # it tells no beam's tokens
        _refuse("best_of", "needs the VLM_CB pipeline")
    for field, neutral in _PENALTIES.items():
        if (getattr(params, field) or neutral) != neutral:
            _refuse(field, "cannot be used with beam search", f"set it to {neutral}")
    for field in ("stop", "min_tokens"):
        if getattr(params, field):
            _refuse(field, "cannot be used with beam search")
    if plan.model.scheduler and params.best_of > (limit := plan.model.scheduler["max_num_seqs"]):
        _refuse("best_of", f"cannot exceed the {limit} sequences of a step", "lower it")


def _refuse(field: str, problem: str, fix: str = "leave it out") -> NoReturn:
    raise InvalidInputError(field, f"{problem} with an OpenVINO IR model", f"{fix}, or run the model's safetensors")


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
    config |= {field: getattr(params, field) or neutral for field, neutral in _PENALTIES.items()}
    config["logprobs"] = int(params.logprobs is not None)
    return config | _sampling(request, index, plan) | _drafting(request, plan)


def _sampling(request: Request, index: int, plan: Plan) -> dict[str, Any]:
    params = request.params
    temperature = 1 if params.temperature is None else params.temperature
    if temperature < _GREEDY_BELOW or params.min_p == 1 or params.top_k == 1:
        return {}
    seed = secrets.randbits(64) if params.seed is None else params.seed
    choice_seed = int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=4).digest())  # genai keeps 32 bits
    config = {"do_sample": True, "rng_seed": choice_seed, "temperature": temperature}
    config |= {"top_p": params.top_p or 1, "min_p": params.min_p or 0}
    return config | ({"top_k": params.top_k} if 0 < (params.top_k or 0) < plan.limits.vocab_size else {})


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
