"""The GPU's sampler picks the same tokens as the CPU's, from the same logits and seed."""

import random

import numpy as np
import pytest
import torch

from tests.support.gpu import ON_GPU
from tests.support.native import TIERS, Rig
from tokenmill import SamplingParams
from tokenmill.backends.backend import SampleRequest, Sampling
from tokenmill.backends.cpu import _native
from tokenmill.backends.torch.sampling import sample


def on_device(device, logits, requests):
    tokens = torch.zeros(len(requests), dtype=torch.int32, device=device.torch_device)
    return list(sample(device, torch.tensor(logits, device=device.torch_device), requests, tokens))


def on_cpu(logits, requests):
    rig = Rig(TIERS[0], threads=1)
    tensor = rig.input(logits)
    rig.run(tensor, range(len(logits)))
    native = [request._replace(sampler=request.sampler and _native.Sampling(*request.sampler)) for request in requests]
    return _native.sample(rig.program, tensor, native)


def random_request(rng, row, width):
    def some(limit):
        return rng.choices(range(width), k=rng.choice([0, 0, limit]))

    top_logprobs = rng.choice([-1, 0, 5])
    if rng.random() < 0.1:
        return SampleRequest(row, None, rng.randrange(width), 5, max(top_logprobs, 0))
    params = SamplingParams(
        temperature=rng.choice([0, 0.3, 1, 1.9]),
        top_k=rng.choice([0, 0, 1, 20, 5000]),
        top_p=rng.choice([1, 1, 0.9, 0.3, 1e-6]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        typical_p=rng.choice([1, 1, 0.9, 0.2, 0]),
        top_n_sigma=rng.choice([0, 0, 0.7, 3]),
        xtc_probability=rng.choice([0, 0.5, 1]),
        xtc_threshold=rng.choice([0, 0.01, 0.1, 0.6]),
        repetition_penalty=1.3,
        presence_penalty=-2,
        frequency_penalty=0.7,
        logit_bias={token: rng.uniform(-5, 9) for token in some(4)},
    )
    history = some(300) * 2
    allowed = rng.choice([None, rng.randbytes(-(-width // 32) * 4)])
    sampling = Sampling.of(params, rng.getrandbits(64), rng.randrange(3))
    dry = [(token, rng.choice([0.8, 4.3, 1e30])) for token in {*some(9), width}]
    return SampleRequest(
        row, sampling, 0, rng.randrange(999), top_logprobs, some(9), history, len(history) // 3, allowed, dry
    )


@pytest.mark.parametrize("width", [37, 4500] + [151936] * ON_GPU)
def test_every_setting(device, width):
    rng, rows = random.Random(width), 200 if ON_GPU else 30
    logits = np.round(3 * np.random.default_rng(0).standard_normal((rows, width), np.float32), 1)  # with ties
    requests = [random_request(rng, row, width) for row in rng.sample(range(rows), rows - 2)]
    results = on_device(device, logits, requests)
    for (token, logprob, rank, top), expected in zip(results, on_cpu(logits, requests), strict=True):
        assert (token, rank, [other for other, _ in top]) == (expected[0], expected[2], [t for t, _ in expected[3]])
        assert [logprob, *dict(top).values()] == pytest.approx([expected[1], *dict(expected[3]).values()], abs=1e-5)
    assert [on_device(device, logits, [request])[0] for request in requests[:5]] == results[:5]


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(device, temperature):
    logits = np.zeros((4, 40), np.float32)
    logits[0, 7], logits[1, 39], logits[2] = np.nan, np.inf, -np.inf
    sampling = Sampling.of(SamplingParams(temperature=temperature), 0, 0)
    requests = [SampleRequest(row, sampling, 0, 1, -1) for row in range(4)] + [SampleRequest(0, None, 3, 1, 0)]
    assert [token >= 0 for token, *_ in on_device(device, logits, requests)] == [False, False, False, True, False]


@pytest.mark.parametrize("wrong", [{"row": 1}, {"token": 40}, {"banned": [40]}, {"history": [-1]}, {"allowed": b"1"}])
def test_an_index_out_of_range_never_reaches_the_device(device, wrong):
    request = SampleRequest(0, Sampling.of(SamplingParams(), 0, 0), 0, 1, -1)._replace(**wrong)
    with pytest.raises(ValueError, match=r"out of range|smaller"):
        on_device(device, np.zeros((1, 40), np.float32), [request])
