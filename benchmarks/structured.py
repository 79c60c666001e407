#!/usr/bin/env python3
"""Structured output on varied schemas: how many compile, end and are valid. With --speed, what it costs."""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from itertools import pairwise
from typing import Any

import jsonschema
from schema_generator import Schema, draw_schema

from tokenmill import LLM, SamplingParams, StructuredOutputsParams
from tokenmill.errors import InvalidInputError


def conversation(schema: Schema) -> list[dict[str, str]]:
    request = f"Describe one made-up {schema['title'].lower()} as JSON. Keep it brief."
    return [{"role": "user", "content": request}]


def held_to(schema: Schema, seed: int, max_tokens: int) -> SamplingParams:
    structured = StructuredOutputsParams(json=schema)
    return SamplingParams(temperature=1, seed=seed, max_tokens=max_tokens, structured_outputs=structured)


def compiling(llm: LLM, schemas: list[Schema]) -> list[Schema]:
    accepted = []
    for schema in schemas:
        try:
            llm.chat(conversation(schema), held_to(schema, 0, 0))
        except InvalidInputError as error:
            print(f"refused: {error}")
        else:
            accepted.append(schema)
    return accepted


def measure_validity(llm: LLM, schemas: list[Schema], max_tokens: int) -> None:
    accepted = compiling(llm, schemas)
    params = [held_to(schema, seed, max_tokens) for seed, schema in enumerate(accepted)]
    outputs = [result.outputs[0] for result in llm.chat([conversation(schema) for schema in accepted], params)]
    counts: Counter[str] = Counter()
    for schema, output in zip(accepted, outputs, strict=True):
        if output.finish_reason != "stop":
            print(f"unfinished: ...{output.text[-80:]!r}")
            continue
        counts["stopped"] += 1
        try:
            jsonschema.validate(json.loads(output.text), schema)
        except (ValueError, jsonschema.ValidationError) as error:
            print(f"invalid: {output.text!r}: {str(error).splitlines()[0]}")
        else:
            counts["valid"] += 1
    print(f"{len(schemas)} schemas: {len(accepted)} compile, {counts['stopped']} end in stop, {counts['valid']} valid")
    print(f"median answer: {statistics.median(len(output.token_ids) for output in outputs):.0f} tokens")


def decode(llm: LLM, schemas: list[Schema], params: list[SamplingParams], totals: Counter[str]) -> list[int]:
    """Adds up the steps in which every stream decodes, and returns each answer's length."""
    backend = llm._model.engine.backend
    sample, steps = backend.sample, []

    def timed(requests: list[Any]) -> Any:
        steps.append((time.perf_counter(), len(requests), sum(request.position for request in requests)))
        return sample(requests)

    backend.sample = timed
    results = llm.chat([conversation(schema) for schema in schemas], params)
    backend.sample = sample
    for (start, streams, before), (end, later_streams, after) in pairwise(steps):
        if streams == later_streams == len(schemas):
            totals.update(seconds=end - start, sampled=streams, tokens=after - before)
    return [len(result.outputs[0].token_ids) for result in results]


def measure_speed(llm: LLM, schemas: list[Schema], batches: int) -> None:
    """Each batch runs constrained, and then free to the same lengths."""
    accepted = compiling(llm, schemas[: 16 * batches + 16])
    for streams in (1, 16):
        held: Counter[str] = Counter()
        free: Counter[str] = Counter()
        for batch in range(batches):
            chosen = [accepted[(batch * streams + place) % len(accepted)] for place in range(streams)]
            lengths = decode(llm, chosen, [held_to(schema, seed, 128) for seed, schema in enumerate(chosen)], held)
            params = [SamplingParams(temperature=1, seed=0, max_tokens=length, ignore_eos=True) for length in lengths]
            decode(llm, chosen, params, free)
        base = free["tokens"] / free["seconds"]
        rate, sampled = held["tokens"] / held["seconds"], held["sampled"] / held["seconds"]
        print(
            f"{streams:2} streams: free {base:.0f} tokens/s; constrained {rate:.0f} with forced tokens "
            f"({rate / base:.0%}), {sampled:.0f} without, which is per step ({sampled / base:.0%})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemas", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--speed", action="store_true", help="compare with free decoding instead")
    parser.add_argument("--batches", type=int, default=10, help="of each size, with --speed")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    schemas = [draw_schema(rng) for _ in range(args.schemas)]
    with LLM(args.model, weight_format="int8", enable_speculation=False) as llm:
        if args.speed:
            measure_speed(llm, schemas, args.batches)
        else:
            measure_validity(llm, schemas, args.max_tokens)


if __name__ == "__main__":
    main()
