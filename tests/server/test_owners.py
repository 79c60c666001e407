"""Each API key has its own prefix cache and stored responses, and cache_salt divides them further."""

import pytest

from tests.support.serving import answer, refusal

PROMPT = "tick " * 40
MESSAGES = [{"role": "user", "content": PROMPT}]
# The last two would be one owner if a key and a salt were only joined.
OWNERS = [("ann", ""), ("bob", ""), ("ann", "x"), ("bob", "x"), ("ann", "e"), ("anne", "")]


@pytest.fixture
def send(scripted_server):
    server = scripted_server("Yes", api_keys=["ann", "anne", "bob"])

    def send(owner, method, path, **body):
        key, salt = owner
        place = {"json": body | {"cache_salt": salt}} if method == "POST" else {"params": {"cache_salt": salt}}
        return server.http.request(method, path, headers={"authorization": f"Bearer {key}"}, **place)

    return send


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": PROMPT}),
        ("/v1/chat/completions", {"messages": MESSAGES}),
        ("/v1/responses", {"input": PROMPT}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 9}),
    ],
)
def test_a_prefix_is_cached_for_its_owner_alone(send, path, body):
    def cached_tokens(owner):
        usage = answer(send(owner, "POST", path, **body))["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert [cached_tokens(owner) for owner in OWNERS] == [0] * len(OWNERS)
    assert all(cached_tokens(owner) >= 32 for owner in OWNERS)


def test_a_key_resets_only_its_own_prefix_cache(send):
    def is_cached(owner):
        usage = answer(send(owner, "POST", "/v1/completions", prompt=PROMPT))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert not any(map(is_cached, OWNERS))
    response = answer(send(("ann", ""), "POST", "/v1/responses", input="Hi"))
    for _ in range(2):
        answer(send(("ann", ""), "POST", "/reset_prefix_cache"))
        assert [is_cached(owner) for owner in OWNERS] == [key != "ann" for key, _ in OWNERS]
        assert all(map(is_cached, OWNERS))
    assert answer(send(("ann", ""), "GET", f"/v1/responses/{response['id']}")) == response


def test_a_response_exists_for_its_owner_alone(send):
    for owner in OWNERS:
        response = answer(send(owner, "POST", "/v1/responses", input="Hi"))
        path, reference = f"/v1/responses/{response['id']}", [{"id": response["output"][0]["id"]}]
        for other in (other for other in OWNERS if other != owner):
            refusal(send(other, "GET", path), 404)
            refusal(send(other, "DELETE", path), 404)
            going_on = send(other, "POST", "/v1/responses", input="So?", previous_response_id=response["id"])
            assert refusal(going_on)["code"] == "previous_response_not_found"
            assert refusal(send(other, "POST", "/v1/responses", input=reference))["code"] == "item_not_found"
        assert answer(send(owner, "GET", path)) == response
        answer(send(owner, "POST", "/v1/responses", input=reference, previous_response_id=response["id"]))
        assert answer(send(owner, "DELETE", path))["deleted"]
