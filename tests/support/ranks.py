"""A split model against the same one in one process."""

import random
from pathlib import Path

from tokenmill import LLM, SamplingParams

PROMPTS = [{"prompt_token_ids": random.Random(length).choices(range(3, 1000), k=length)} for length in (70, 41, 5)]
SCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3, prompt_logprobs=3)
TENSORS, STAGES = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


def scored(model, lora=None, **options):
    with LLM(model, **{"kv_cache_dtype": "f32", "max_num_batched_tokens": 37} | options) as llm:
        return rows_of(llm.generate(PROMPTS, SCORED, lora=lora))


def rows_of(results):
    return [row for result in results for row in (*result.prompt_logprobs[1:], *result.outputs[0].logprobs)]


def differences(rows, expected):
    assert [next(iter(row)) for row in rows] == [next(iter(row)) for row in expected]
    pairs = zip(rows, expected, strict=True)
    return [abs(a[token].logprob - b[token].logprob) for a, b in pairs for token in a.keys() & b.keys()]


def children_of(pid):
    return sorted(
        int(word) for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()
    )


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def listening_hosts(pids):
    import psutil

    sockets = [
        connection for pid in pids if not is_gone(pid) for connection in psutil.Process(pid).net_connections("tcp")
    ]
    return {
        connection.laddr.ip.removeprefix("::ffff:") for connection in sockets if connection.status == psutil.CONN_LISTEN
    }
