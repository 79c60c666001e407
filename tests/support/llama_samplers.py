"""llama.cpp's own samplers, called in its shared library. The signatures are those of the pinned build."""

import ctypes
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache

import numpy as np

from tests.support import llama_cpp

_TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_SAMPLERS = {
    "temp": [c_float],
    "top_k": [c_int32],
    "top_n_sigma": [c_float],
    **dict.fromkeys(("min_p", "top_p", "typical"), (c_float, c_size_t)),
    "xtc": [c_float, c_float, c_size_t, c_uint32],
    "penalties": [c_int32, c_float, c_float, c_float],
    "dry": [c_void_p, c_int32, c_float, c_float, c_int32, c_int32, c_void_p, c_size_t],
}


class _Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class _ModelParams(ctypes.Structure):
    _fields_ = (("before", c_int64 * 8), ("vocab_only", c_bool), ("after", c_bool * 7))


@cache
def _library():
    return ctypes.CDLL(llama_cpp.LIBRARY)


def _call(name, result, types, *arguments):
    return ctypes.CFUNCTYPE(result, *types)((name, _library()))(*arguments)


@contextmanager
def vocabulary(path):
    params = _call("llama_model_default_params", _ModelParams, [])
    params.vocab_only = True
    model = _call("llama_model_load_from_file", c_void_p, [c_char_p, _ModelParams], bytes(path), params)
    assert model
    try:
        yield _call("llama_model_get_vocab", c_void_p, [c_void_p], model)
    finally:
        _call("llama_model_free", None, [c_void_p], model)


@contextmanager
def sampler(name, *settings):
    """Gives a function from logits, and the tokens so far, to logits in which dropped tokens are minus infinity."""
    handle = _call(f"llama_sampler_init_{name}", c_void_p, _SAMPLERS[name], *settings)

    def apply(logits, history=()):
        _call("llama_sampler_reset", None, [c_void_p], handle)
        for token in history:
            _call("llama_sampler_accept", None, [c_void_p, c_int32], handle, token)
        ids = np.flatnonzero(logits > -np.inf)
        data = np.zeros(len(ids), _TOKEN_DATA)
        data["id"], data["logit"] = ids, logits[ids]
        candidates = _Candidates(data.ctypes.data, len(data), -1, False)
        _call("llama_sampler_apply", None, [c_void_p, c_void_p], handle, ctypes.byref(candidates))
        kept = data[(candidates.data - data.ctypes.data) // data.itemsize :][: candidates.size]
        result = np.full_like(logits, -np.inf)
        result[kept["id"]] = kept["logit"]
        return result

    try:
        yield apply
    finally:
        _call("llama_sampler_free", None, [c_void_p], handle)


def dry_sampler(vocab, multiplier, base, allowed_length, last_n, breakers):
    texts = (c_char_p * len(breakers))(*(text.encode() for text in breakers))
    context_length = last_n  # which only bounds that window
    return sampler("dry", vocab, context_length, multiplier, base, allowed_length, last_n, texts, len(breakers))
