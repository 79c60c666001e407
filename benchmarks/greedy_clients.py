"""Sends the costliest legal requests, over and over, beside a small client and a health check."""

import base64
import io
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from http.client import HTTPException
from typing import Any

from PIL import Image
from servers import fetch, send

STEP_TOKENS = 256
PATIENCE_SECONDS = 45  # a greedy client leaves after this long, and asks again
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
AMBIGUOUS_GRAMMAR = "root ::= e\ne ::= e e | [a-z ]"


def ids(count: int) -> list[int]:
    return random.choices(range(100, 250), k=count)


@cache
def huge_image() -> bytes:
    """Returns a chat with a PNG of 79 megapixels."""
    Image.new("RGBA", (8900, 8900)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}]
    return json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 8}).encode()


@cache
def huge_body(kind: str) -> bytes:
    """Returns 30 MB of token ids, or of text."""
    return b'{"prompt":%s}' % (b"[%s1]" % (b"1," * 15_000_000) if kind == "ids" else b'"%s"' % (b"12345," * 5_000_000))


def greedy_requests(context: int) -> dict[str, Callable[[], tuple[str, Any]]]:
    endless = {"ignore_eos": True, "max_tokens": context // 2}
    costly = {"structured_outputs": {"grammar": AMBIGUOUS_GRAMMAR}, "max_tokens": 8}
    return {
        "n=128": lambda: (COMPLETIONS, {"prompt": ids(4), "n": 128, **endless}),
        "n=128, streamed": lambda: (COMPLETIONS, {"prompt": ids(4), "n": 128, "stream": True, **endless}),
        "4,096 prompts": lambda: (COMPLETIONS, {"prompt": [ids(8) for _ in range(4096)], "max_tokens": 24}),
        "long prompt": lambda: (COMPLETIONS, {"prompt": ids(context - 16), "max_tokens": 8}),
        "30 MB of ids": lambda: (COMPLETIONS, huge_body("ids")),
        "30 MB of text": lambda: ("/tokenize", huge_body("text")),
        "huge image": lambda: (CHAT, huge_image()),
        "costly grammar": lambda: (COMPLETIONS, {"prompt": ids(4), "n": 128, **costly}),
    }


@dataclass
class Seen:
    """Holds what the clients saw. Times are in seconds."""

    full_step: float
    health: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)
    small_statuses: Counter[int] = field(default_factory=Counter)  # of both, where 0 is no answer
    greedy_outcomes: Counter[str] = field(default_factory=Counter)


def first_token(port: int, prompt: list[int]) -> tuple[int, float]:
    started = time.monotonic()
    return fetch(port, COMPLETIONS, {"prompt": prompt, "max_tokens": 1})[0], time.monotonic() - started


def health(port: int) -> tuple[int, float]:
    started = time.monotonic()
    return fetch(port, "/health")[0], time.monotonic() - started


def crowd(port: int, seconds: float) -> Seen:
    """Times a full step on the idle server, and then runs all the clients for this long."""
    context = json.loads(fetch(port, "/v1/models")[1])["data"][0]["max_model_len"]
    requests = greedy_requests(context)
    for make in requests.values():
        make()
    seen = Seen(sorted(first_token(port, ids(min(STEP_TOKENS, context - 1)))[1] for _ in range(5))[2])
    end = time.monotonic() + seconds

    def greedy(name: str) -> None:
        while (left := end - time.monotonic()) > 0:
            outcome, leaves_at = "left", time.monotonic() + min(left, PATIENCE_SECONDS)
            with suppress(OSError, HTTPException), closing(send(port, *requests[name]())) as connection:
                connection.sock.settimeout(max(leaves_at - time.monotonic(), 0.01))
                with connection.getresponse() as response:
                    while time.monotonic() < leaves_at and outcome == "left":
                        outcome = "left" if response.read1(2**20) else f"status {response.status}"
            seen.greedy_outcomes[f"{name}: {outcome}"] += 1
            time.sleep(1)

    def small(ask: Callable[[], tuple[int, float]], times: list[float]) -> None:
        while time.monotonic() < end:
            status = 0
            with suppress(OSError, HTTPException):
                status, taken = ask()
                times.append(taken)
            seen.small_statuses[status] += 1
            time.sleep(0.1)

    threads = [threading.Thread(target=greedy, args=[name]) for name in requests]
    threads.append(threading.Thread(target=small, args=(lambda: health(port), seen.health)))
    threads.append(threading.Thread(target=small, args=(lambda: first_token(port, ids(12)), seen.first_tokens)))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return seen
