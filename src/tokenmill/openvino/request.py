"""Checks a request against what OpenVINO can do."""

from dataclasses import dataclass
from typing import NoReturn

from tokenmill.engine.request import Request
from tokenmill.errors import ContextLengthError, InvalidInputError
from tokenmill.openvino.plan import Plan
from tokenmill.openvino.sampling import NEUTRAL_PENALTIES
from tokenmill.sampling_params import extra_samplers_in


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
    has_penalty = any((getattr(params, field) or neutral) != neutral for field, neutral in NEUTRAL_PENALTIES.items())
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
    if plan.model.has_vision and not plan.model.scheduler:  # VLMPipeline returns no token ids of beams
        _refuse("best_of", "needs the VLM_CB pipeline")
    for field, neutral in NEUTRAL_PENALTIES.items():
        if (getattr(params, field) or neutral) != neutral:
            _refuse(field, "cannot be used with beam search", f"set it to {neutral}")
    for field in ("stop", "min_tokens"):
        if getattr(params, field):
            _refuse(field, "cannot be used with beam search")
    if plan.model.scheduler and params.best_of > (limit := plan.model.scheduler["max_num_seqs"]):
        _refuse("best_of", f"cannot exceed the {limit} sequences of a step", "lower it")


def _refuse(field: str, problem: str, fix: str = "leave it out") -> NoReturn:
    raise InvalidInputError(field, f"{problem} with an OpenVINO IR model", f"{fix}, or run the model's safetensors")
