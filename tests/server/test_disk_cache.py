"""A server that starts again finds its prompts on disk, each for its own API key."""

import os
import signal
from contextlib import closing

import pytest

from tests.support.checkpoints import SMOL
from tests.support.commands import tokenmill
from tests.support.disk import CAP, PROMPT, use_own_disk
from tests.support.scripted import wait_until
from tests.support.serving import Client, ThreadedServer, answer, serve_command
from tokenmill import LLM

QUESTION = "Here is a list: " + ", ".join(f"item {number}" for number in range(70)) + ". Which is last?"


def test_after_a_kill_the_sdk_gets_the_same_answer_from_disk_until_it_is_cleared(tmp_path):
    env, replies = os.environ | {"TOKENMILL_CACHE": str(tmp_path / "cache")}, []
    for ending in (signal.SIGKILL, signal.SIGTERM):
        with serve_command(tmp_path / "log", SMOL, env=env) as (process, url), closing(Client(url)) as client:
            messages = [{"role": "user", "content": QUESTION}]
            create = client.sdk.chat.completions.create
            replies.append(create(model=SMOL, messages=messages, temperature=0, max_tokens=4, logprobs=True))
            if ending == signal.SIGKILL:
                size = replies[0].usage.prompt_tokens // 16 * 16 * 23040
                wait_until(lambda: client.metric("tokenmill:prefix_cache_disk_written_bytes_total") >= size)  # noqa: B023
            hits = [
                client.metric(f"{name}_hits_total") for name in ("tokenmill:prefix_cache_disk", "vllm:prefix_cache")
            ]
            process.send_signal(ending)
            process.wait()
    cold, warm = replies
    assert (cold.usage.prompt_tokens_details.cached_tokens, warm.choices) == (0, cold.choices)
    assert hits == [warm.usage.prompt_tokens_details.cached_tokens] * 2
    assert hits[0] >= warm.usage.prompt_tokens - 16

    assert f"MiB  {SMOL}\n" in tokenmill("cache", env=env).stdout
    wrong = tokenmill("cache", "clear", "other/model", env=env)
    assert (wrong.returncode, "no prefixes of other/model" in wrong.stderr) == (1, True)
    assert "removed" in tokenmill("cache", "clear", SMOL, env=env).stdout
    assert not list((tmp_path / "cache/prefix-cache").glob("*.kv"))
    assert list((tmp_path / "cache/packed-weights").glob("*.bin"))


@pytest.fixture
def restarted(tiny, tmp_path, monkeypatch):
    """Starts a server for some calls, each a key and a salt or "reset". Returns whether each prompt was cached."""
    use_own_disk(monkeypatch, tmp_path)

    def call(server, key, salt):
        headers = {"authorization": f"Bearer {key}"}
        if salt == "reset":
            return answer(server.http.post("/reset_prefix_cache", headers=headers)) and None
        body = {"prompt": PROMPT, "max_tokens": 1, "cache_salt": salt}
        usage = answer(server.http.post("/v1/completions", json=body, headers=headers))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    def run(*calls):
        with LLM(tiny, prefix_cache_disk=CAP) as llm, closing(ThreadedServer(llm, api_keys=["ann", "bob"])) as server:
            return [call(server, *arguments) for arguments in calls]

    return run


def test_keys_and_salts_stay_apart_and_a_key_resets_only_its_own(restarted):
    owners = [("ann", ""), ("ann", "x"), ("bob", "")]
    assert [restarted(owner) for owner in owners] == [[False]] * 3
    assert restarted(*owners, ("ann", "reset"), ("ann", "")) == [True, True, True, None, False]
    assert restarted(*owners) == [True, False, True]
