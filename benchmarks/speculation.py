#!/usr/bin/env python3
"""Times decoding with and without speculation, in turns, and checks that the answers are the same."""

import argparse
import asyncio
import statistics
import time
from dataclasses import replace
from typing import NamedTuple

from tokenmill import AsyncLLM, SamplingParams

FUNCTION = '''def summarize_orders(orders, rates, today):
    """Return the totals for each customer, in euros."""
    res = {}
    skipped = []
    for order in orders:
        if order.status == "cancelled":
            skipped.append(order.id)
            continue
        if order.currency not in rates:
            raise ValueError(f"no rate for {order.currency}")
        amount = 0
        for line in order.lines:
            price = line.unit_price * line.quantity
            if line.discount:
                price -= price * line.discount / 100
            amount += price
        amount = round(amount * rates[order.currency], 2)
        if order.customer not in res:
            res[order.customer] = {
                "total": 0,
                "count": 0,
                "overdue": 0,
                "latest": order.date,
            }
        entry = res[order.customer]
        entry["total"] += amount
        entry["count"] += 1
        if order.date > entry["latest"]:
            entry["latest"] = order.date
        if not order.paid and order.due_date < today:
            entry["overdue"] += amount
    for customer, entry in res.items():
        entry["average"] = round(entry["total"] / entry["count"], 2)
        if entry["overdue"] > 1000:
            logger.warning("%s owes %s", customer, entry["overdue"])
    if skipped:
        logger.info("skipped %d cancelled orders", len(skipped))
    if not res:
        logger.info("there were no orders")
    return res
'''
RENAME = f"Rename the variable `res` to `totals` in this function, and show all of it.\n\n```python\n{FUNCTION}```"
TASKS = (
    "checks whether a string is a palindrome",
    "merges two sorted lists",
    "returns the n-th Fibonacci number",
    "counts the words in a text file",
    "finds an item in a sorted list by binary search",
)
CODE = [f"Write a Python function that {task}." for task in TASKS]
PLACES = ("a lighthouse", "a night train", "an orchard", "a flooded town")
PEOPLE = ("a clockmaker", "two sisters", "a retired judge", "a lost child")
PROSE = [f"Write a story about {person} and {place}." for person in PEOPLE for place in PLACES]
GREEDY = SamplingParams(temperature=0, max_tokens=500)
FREE = SamplingParams(temperature=1, seed=1, max_tokens=128, ignore_eos=True)


class Job(NamedTuple):
    batches: list[list[str]]  # each is asked at once
    params: SamplingParams


JOBS = {
    "rename": Job([[RENAME]], GREEDY),
    "code": Job([[request] for request in CODE], replace(GREEDY, max_tokens=200)),
    "prose": Job([[request] for request in PROSE[:3]], FREE),
    "prose x 16": Job([PROSE], FREE),
    "code x 16": Job([[f"{request} Call it f{i}." for i, request in enumerate((CODE * 4)[:16])]], FREE),
}


async def decode(llm: AsyncLLM, job: Job) -> tuple[float, list[list[int]]]:
    """Tokens a second, from each batch's first token to its last, and the answers."""
    seconds, answers, arrivals = 0.0, [], []

    async def ask(request: str) -> list[int]:
        tokens = []
        async for delta in llm.stream([{"role": "user", "content": request}], job.params):
            tokens += delta.token_ids
            arrivals.append(time.perf_counter())
        return tokens

    llm._model.engine.reset_prefix_cache()
    for batch in job.batches:
        answers += await asyncio.gather(*map(ask, batch))
        seconds += arrivals[-1] - arrivals[0]
        arrivals.clear()
    return sum(len(answer) - 1 for answer in answers) / seconds, answers


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weight-format", default="int8")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    configs = {
        "none": None,
        "ngram": {"method": "ngram", "num_speculative_tokens": 8},
        "draft": {"method": "draft_model", "model": args.draft, "num_speculative_tokens": 5},
    }
    for name in args.jobs:
        rates = {method: [] for method in configs}
        shares, expected = {}, None
        for _ in range(args.rounds):
            for method, config in configs.items():  # each starts knowing nothing of the costs or the acceptance
                async with AsyncLLM(args.model, weight_format=args.weight_format, speculative_config=config) as llm:
                    rate, answers = await decode(llm, JOBS[name])
                    shares[method] = llm._model.engine.stats().acceptance
                if answers != (expected := expected or answers):
                    raise SystemExit(f"{method} changed an answer")
                rates[method].append(rate)
        print(f"{name}: {sum(map(len, expected))} tokens, {statistics.median(rates['none']):.1f} tok/s without")
        for method in list(configs)[1:]:
            ratios = sorted(own / plain for own, plain in zip(rates[method], rates["none"], strict=True))
            print(
                f"  {method}: {statistics.median(ratios):.2f} x ({ratios[0]:.2f} to {ratios[-1]:.2f}), "
                f"{shares[method].accepted_tokens} of {shares[method].drafted_tokens} drafted tokens accepted",
                flush=True,
            )


if __name__ == "__main__":
    asyncio.run(main())
