"""Sending, streaming and failing, in Chromium against the real server."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.chat_page import (
    CHAT,
    alert,
    answer,
    ask,
    assistant,
    box,
    button,
    facts,
    reload,
    requested,
    send,
    user,
    visit,
)
from tests.support.scripted import assert_settles
from tests.support.serving import ThreadedServer
from tokenmill.errors import GenerationError


def test_an_answer_streams_with_its_model_and_speed_and_the_context(page, open_chat, hold, tokenizer):
    server = open_chat("One **two** three four", options={"max_model_len": 500}, ping_interval=0.01)
    gate = hold(server, len(tokenizer.encode("One **two** three")))
    expect(page.locator("#context-tokens")).to_have_text("0 of 500")
    send(page, "Count")
    expect(answer(page).locator("strong")).to_have_text("two")
    expect(answer(page)).to_have_text("One two three")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.answer strong'))")
    page.wait_for_timeout(150)  # a rate needs some time
    gate.open()
    expect(facts(page)).to_have_text(re.compile(r"^model · 7 tokens · [\d.]+ tokens/s$"))
    expect(answer(page)).to_have_text("One two three four")
    assert page.evaluate("getSelection().toString()") == "two"
    total = server.chat("Count").json()["usage"]["total_tokens"]
    expect(page.locator("#context-tokens")).to_have_text(f"{total} of 500")
    assert page.get_by_label("Context").evaluate("meter => meter.value") == total / 500


def test_a_long_prompt_shows_how_far_it_is_read_and_does_not_count_in_the_speed(page, open_chat, hold):
    gate = hold(open_chat([2], options={"max_num_batched_tokens": 100}), 2)
    send(page, "word " * 300)
    expect(page.locator("#activity")).to_have_text(re.compile(r"^Reading the prompt: 200 of 3\d\d$"))
    expect(page.get_by_role("progressbar")).to_be_visible()
    gate.open()
    expect(facts(page)).to_have_text("model · 1 token")
    expect(page.get_by_role("progressbar")).to_be_hidden()


def test_settings_reach_the_request_and_blank_ones_do_not(page, open_chat):
    open_chat("One two three", model={"names": ["first", "second"]})
    options = {"include_usage": True, "continuous_usage_stats": True, "flush_interval": 0.1}
    stream = {"stream": True, "stream_options": options, "return_progress": True}
    assert ask(page, "Hi") == {"model": "first", "messages": [user("Hi")], **stream}

    button(page, "New chat").click()
    page.get_by_label("Model", exact=True).select_option("second")
    typed = {"System prompt": "Be brief.", "Temperature": "0", "Top-p": ".5", "Top-k": "07", "Min-p": "0,1"}
    typed |= {"Repetition penalty": "1.2", "Max tokens": "2", "Seed": str(2**63 - 1)}
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 7, "min_p": 0.1, "repetition_penalty": 1.2}
    sampling |= {"max_tokens": 2, "seed": 2**63 - 1}
    messages = [{"role": "system", "content": "Be brief."}, user("Hi")]
    assert ask(page, "Hi") == {"model": "second", "messages": messages, **sampling, **stream}
    expect(answer(page)).to_have_text("One two")
    expect(facts(page)).to_contain_text("second · Reached the token limit")


def test_only_a_plain_enter_sends(page, open_chat):
    open_chat("Hello")
    send(page, " ")
    box(page).fill("One")
    box(page).press("Shift+Enter")
    page.keyboard.type("Two")
    box(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(page.get_by_role("log")).to_be_empty()
    with page.expect_request(CHAT) as sent:
        button(page, "Send").click()
    assert sent.value.post_data_json["messages"] == [user("One\nTwo")]


def test_stop_ends_the_request_and_keeps_what_came(page, open_chat, hold):
    server = open_chat("One two three four")
    gate = hold(server, 2)
    send(page, "Count")
    expect(answer(page)).to_have_text("One two")
    send(page, "Not yet")
    with page.expect_event("requestfailed"):
        button(page, "Stop").dblclick(delay=200)  # its second click lands on Send
    expect(facts(page)).to_contain_text("Stopped")
    expect(alert(page)).to_be_empty()
    expect(box(page)).to_have_value("Not yet")
    gate.open()
    assert_settles(server.llm)
    assert ask(page, "Go on")["messages"] == [user("Count"), assistant("One two"), user("Go on")]


def test_leaving_before_the_first_token(page, open_chat, hold):
    hold(open_chat("Hello"), 0)
    with page.expect_request(CHAT):
        send(page, "One")
    box(page).fill("Two")
    box(page).press("Escape")
    expect(box(page)).to_have_value("One\n\nTwo")
    expect(page.get_by_role("log")).to_be_empty()


def test_a_missing_or_wrong_key_leads_to_its_field(page, open_chat):
    page.set_viewport_size({"width": 375, "height": 667})
    open_chat("Hello", api_keys=["sesame"])
    key = page.get_by_label("API key")
    expect(alert(page)).to_contain_text("needs an API key")
    expect(key).to_be_focused()
    for wrong, problem in (("鍵", "cannot carry"), ("barley", "refused this API key")):
        key.fill(wrong)
        key.press("Enter")
        expect(alert(page)).to_contain_text(problem)
    send(page, "Hi")
    expect(key).to_be_focused()
    expect(box(page)).to_have_value("Hi")

    key.fill("sesame")
    key.press("Enter")
    expect(page.get_by_label("Model", exact=True)).to_have_value("model")
    expect(alert(page)).to_be_empty()
    reload(page)
    ask(page, "Hi")
    expect(answer(page)).to_have_text("Hello")
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [["sesame"], 0]


def test_a_refused_setting_is_pointed_at_and_the_message_comes_back(page, open_chat):
    server = open_chat("Hello")
    top_p = page.get_by_label("Top-p")
    for typed, problem in (("7", server.chat("Hi", top_p=7).json()["error"]["message"]), ("1e", "must be a number")):
        top_p.clear()
        top_p.press_sequentially(typed)
        send(page, "Hi")
        expect(alert(page)).to_contain_text(problem)
        expect(top_p).to_be_focused()
        expect(box(page)).to_have_value("Hi")
    top_p.fill("1")
    assert ask(page, "Hi")["messages"] == [user("Hi")]
    expect(alert(page)).to_be_empty()


def test_an_error_in_the_stream_is_shown_beside_what_came(page, open_chat, hold):
    server = open_chat("One two three")
    gate = hold(server, 2)
    send(page, "Count")
    expect(answer(page)).to_have_text("One two")

    def fail(draws):
        raise GenerationError("the <b>wheel</b> broke")

    server.backend.sample = fail
    gate.open()
    expect(alert(page)).to_contain_text("the <b>wheel</b> broke")
    expect(answer(page)).to_have_text("One two")
    expect(facts(page)).to_contain_text("Interrupted")


@pytest.mark.parametrize(
    ("respond", "problem"),
    [
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "status 502"),
        (lambda route: route.fulfill(body=': ping\n\ndata: {"choi'), "closed before the answer was complete"),
    ],
    ids=["unreachable", "proxy error", "cut short"],
)
def test_a_failure_on_the_way_loses_no_message(page, smol_server, respond, problem):
    page.route(CHAT, respond)
    visit(page, smol_server.url)
    send(page, "Hi")
    expect(alert(page)).to_contain_text(problem)
    expect(box(page)).to_have_value("Hi")


def test_reasoning_is_folded_away_kept_and_not_sent_back(page, open_chat, hold, tokenizer):
    thought = "<think>Let me **see** now."
    server = open_chat(f"{thought}</think>Four", options={"reasoning_parser": "deepseek_r1"})
    gate = hold(server, len(tokenizer.encode(thought)))
    send(page, "Two and two?")
    page.get_by_text("Reasoning…").click()
    expect(page.locator(".reasoning strong")).to_have_text("see")
    gate.open()
    expect(answer(page)).to_have_text("Four")
    expect(button(page, "Send")).to_be_visible()
    reload(page)
    expect(page.get_by_text("Let me")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.get_by_text("Let me see now.")).to_be_visible()
    assert ask(page, "Sure?")["messages"][1] == assistant("Four")


def test_a_full_context_offers_to_go_on_without_older_messages(page, open_chat):
    open_chat("Yes it is so, as I said", options={"max_model_len": 150})
    go_on = button(page, "Go on without the older messages")
    ask(page, "word " * 200)
    expect(alert(page)).to_contain_text("context of 150 tokens. Shorten your message")
    expect(go_on).to_be_hidden()

    ask(page, "one " * 60)
    ask(page, "two " * 60)
    expect(box(page)).to_have_value("two " * 60)
    assert requested(page, go_on.click)["messages"] == [user("two " * 60)]
    expect(page.get_by_text("The model does not see the messages above")).to_be_visible()
    used = int(page.locator("#context-tokens").inner_text().split()[0])

    ask(page, "three" + " three" * (150 - used - 14))  # which leaves room for a part of the answer
    expect(facts(page)).to_contain_text("The context is full")
    begun = answer(page).inner_text()
    sent = requested(page, go_on.click)
    assert (len(sent["messages"]), sent["messages"][1], sent["continue_final_message"]) == (2, assistant(begun), True)
    button(page, "Send them again").click()
    assert len(ask(page, "four")["messages"]) == 7


def test_after_a_restart_with_another_model_it_goes_on_without_a_reload(page, scripted, tokenizer):
    def start(name, **settings):
        return ThreadedServer(scripted([*tokenizer.encode(f"I am {name}"), 2])[0], {"names": [name]}, **settings)

    first = start("first")
    try:
        ask(visit(page, first.url), "Who?")
    finally:
        first.close()
    send(page, "And now?")
    expect(alert(page)).to_contain_text("cannot be reached")
    second = start("second", port=int(first.url.rpartition(":")[2]))
    try:
        assert requested(page, button(page, "Send").click)["model"] == "second"
        expect(page.locator(".facts")).to_have_text([re.compile("^first"), re.compile("^second")])
        expect(page.get_by_role("status")).to_contain_text("no longer has first, so second answers")
        expect(alert(page)).to_be_empty()
    finally:
        second.close()


def test_the_picker_follows_the_server(page, smol_server):
    [entry] = smol_server.http.get("/v1/models").json()["data"]
    models = {"a": "unloaded", "b": "loaded"}
    listing = lambda: [entry | {"id": name, "status": status} for name, status in models.items()]  # noqa: E731
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [*listing(), entry | {"task": "embed"}]}))
    page.clock.install()
    picker = visit(page, smol_server.url).get_by_label("Model", exact=True)
    expect(picker.locator("option")).to_have_text(["a", "b · loaded"])
    expect(picker).to_have_value("b")
    picker.select_option("a")
    models |= {"a": "loading", "c": "unloaded"}
    page.clock.run_for(6000)
    expect(picker.locator("option")).to_have_text(["a · loading", "b · loaded", "c"])
    expect(picker).to_have_value("a")


def test_a_stuck_engine_is_reported_until_it_goes_on(page, open_chat, hold):
    page.clock.install()
    gate = hold(open_chat("One two", stall_timeout=0.01, ping_interval=0.05), 1)
    send(page, "Count")
    expect(answer(page)).to_have_text("One")
    page.clock.run_for(22_000)
    expect(alert(page)).to_contain_text("has made no progress")
    gate.open()
    expect(answer(page)).to_have_text("One two")
    expect(alert(page)).to_be_empty()


def test_a_server_that_hangs_is_reported(page, smol_server):
    page.clock.install()
    visit(page, smol_server.url)
    for path in (CHAT, "**/health"):
        page.route(path, lambda route: None)
    with page.expect_request(CHAT):
        send(page, "Hi")
    with page.expect_request("**/health"):
        page.clock.run_for(22_000)
    page.clock.run_for(11_000)
    expect(alert(page)).to_contain_text("The server does not answer")
    button(page, "Stop").click()
    expect(box(page)).to_have_value("Hi")


def test_it_follows_the_output_only_from_the_bottom(page, open_chat, hold, tokenizer):
    parts = ["word\n\n" * 30 + name for name in ("First", "Second", "Third")]
    steps = [len(tokenizer.encode("\n\n".join(parts[:count]))) for count in (1, 2)]
    gate = hold(open_chat("\n\n".join(parts)), steps[0])
    viewport = page.get_by_role("main")
    send(page, "Go")
    expect(page.get_by_text("First")).to_be_in_viewport()

    viewport.evaluate("viewport => viewport.scrollTop = 100")
    gate.allow(steps[1] - steps[0])
    expect(page.get_by_text("Second")).to_be_attached()
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    expect(viewport).to_have_js_property("scrollTop", 100)

    viewport.evaluate("viewport => { viewport.scrollTop = 1e6; return new Promise(requestAnimationFrame) }")
    gate.open()
    expect(page.get_by_text("Third")).to_be_in_viewport()


def test_wide_output_does_not_widen_a_phone_screen(page, open_chat):
    page.set_viewport_size({"width": 320, "height": 600})
    word = "wide" * 30
    open_chat(f"{word}\n\n```\n{word}\n```\n\n|{word}|\n|-|\n\n$${word}$$", model={"names": [word]})
    button(page, "Settings").click()
    ask(page, word)
    expect(page.get_by_label("Seed")).to_be_hidden()
    expect(answer(page).locator("table")).to_be_visible()
    for part in ("html", "main"):
        assert page.locator(part).evaluate("part => part.scrollWidth") == 320
    for name in ("Chats", "New chat", "Settings", "Send"):
        expect(button(page, name)).to_be_in_viewport(ratio=1)


def test_both_pages_work_behind_a_path_prefix(page, open_chat):
    server = open_chat("Hello")
    expect(page.get_by_label("Model", exact=True)).to_have_value("model")

    def proxy(route):
        if "/prefix/" not in route.request.url:
            return route.abort()
        return route.continue_(url=route.request.url.replace("/prefix/", "/"))

    page.route("**/*", proxy)
    ask(visit(page, f"{server.url}/prefix/"), "Hi")
    expect(answer(page).locator("p")).to_have_text("Hello")
    page.goto(f"{server.url}/prefix/docs")
    expect(page.get_by_role("heading", name="/v1/completions").first).to_be_visible()
