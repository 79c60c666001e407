"""The chat page and the API page, in Chromium against the real server."""

import json
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, watched_page
from tests.support.scripted import assert_settles
from tests.support.vision import data_url, noise, save_vision_model, saved
from tokenmill import LLM
from tokenmill.errors import GenerationError

CHAT = "**/v1/chat/completions"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def context(browser):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.new_page()  # keeps the window open between tests
    return context


@pytest.fixture
def page(context):
    with watched_page(context) as page:
        yield page


@pytest.fixture
def page_with_fake_clock(browser):
    with watched_page(browser) as page:
        page.clock.install()
        yield page


@pytest.fixture
def open_chat(page, scripted_server):
    def start(script, **settings):
        server = scripted_server(script, **settings)
        page.goto(server.url)
        return server

    return start


class Gate:
    """Holds a scripted model back. Each step of an answer makes one token."""

    def __init__(self, backend, steps):
        self._steps = threading.Semaphore(steps)
        self._backend = backend
        backend.before_step = lambda number: self._steps.acquire()

    def allow(self, steps):
        self._steps.release(steps)

    def open(self):
        self._backend.before_step = lambda number: None
        self.allow(1)


@pytest.fixture
def hold(scripted_server):
    """It depends on the server so that the gates open before the server closes."""
    gates = []

    def make(server, steps):
        gates.append(Gate(server.backend, steps))
        return gates[-1]

    yield make
    for gate in gates:
        gate.open()


def box(page):
    return page.get_by_role("textbox", name="Message")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def answer(page):
    return page.locator(".answer > .markdown").last


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def ask(page, text):
    """Sends the text, waits for the end, and returns the request's body."""
    with page.expect_request(CHAT) as sent:
        send(page, text)
    expect(button(page, "Send")).to_be_visible()
    return sent.value.post_data_json


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def test_an_answer_streams_with_its_speed_and_the_kv_use(page, open_chat, hold, tokenizer):
    server = open_chat("One **two three** four", ping_interval=0.01)
    gate = hold(server, len(tokenizer.encode("One **two")))
    send(page, "Count")
    expect(answer(page).locator("strong")).to_have_text("two")
    expect(page.locator("#speed")).to_contain_text("3 tokens")
    held = server.metric("tokenmill:kv_cache_tokens", state="held")
    assert held
    expect(page.locator("#kv-tokens")).to_contain_text(f"{held:.0f} held")
    assert page.get_by_label("KV cache").evaluate("meter => meter.value") == pytest.approx(
        server.metric("vllm:kv_cache_usage_perc")
    )

    page.evaluate("getSelection().selectAllChildren(document.querySelector('.answer strong'))")
    gate.open()
    expect(page.locator(".answer footer")).to_contain_text("tokens/s")
    expect(answer(page)).to_have_text("One two three four")
    assert page.evaluate("getSelection().toString()").startswith("two")


def test_metrics_are_read_only_around_an_answer(page_with_fake_clock, scripted_server):
    page, server = page_with_fake_clock, scripted_server("Hello")
    reads = []
    page.on("request", lambda request: reads.append(request) if request.url.endswith("/metrics") else None)
    page.goto(server.url)
    page.clock.run_for(10_000)
    assert not reads
    ask(page, "Hi")
    expect(page.locator("#kv")).to_be_visible()
    assert_settles(server.llm)
    page.clock.run_for(10_000)
    expect(page.locator("#kv-tokens")).to_have_text(re.compile("^0 held"))
    count = len(reads)
    for _ in range(5):
        page.clock.run_for(10_000)
        page.evaluate("fetch('health')")  # a round trip, in which a read can end
    assert len(reads) <= count + 1  # the last read may not have begun when they were counted


def test_kv_use_is_hidden_without_metrics(page, open_chat):
    open_chat("Hello", enable_metrics=False)
    with page.expect_response("**/metrics"):
        ask(page, "Hi")
    expect(answer(page)).to_have_text("Hello")
    expect(page.locator("#kv")).to_be_hidden()
    expect(page.get_by_role("alert")).to_be_empty()


def test_the_conversation_is_remembered_until_a_new_chat(page, open_chat):
    open_chat("*Yes*")
    ask(page, "One")
    assert ask(page, "Two")["messages"] == [user("One"), assistant("*Yes*"), user("Two")]
    button(page, "New chat").click()
    expect(page.get_by_role("log")).to_be_empty()
    assert ask(page, "Three")["messages"] == [user("Three")]


def test_settings_reach_the_request_and_blank_ones_do_not(page, open_chat):
    open_chat("One two three", model={"names": ["first", "second"]})
    stream = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    assert ask(page, "Hi") == {"model": "first", "messages": [user("Hi")], **stream}

    button(page, "New chat").click()
    page.get_by_label("Model").select_option("second")
    typed = {"System prompt": "Be brief.", "Temperature": "0", "Top-p": ".5", "Top-k": "07", "Min-p": "0.1"}
    typed |= {"Repetition penalty": "1.2", "Max tokens": "2", "Seed": str(2**63 - 1)}
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 7, "min_p": 0.1, "repetition_penalty": 1.2}
    sampling |= {"max_tokens": 2, "seed": 2**63 - 1}
    messages = [{"role": "system", "content": "Be brief."}, user("Hi")]
    assert ask(page, "Hi") == {"model": "second", "messages": messages, **sampling, **stream}
    expect(answer(page)).to_have_text("One two")
    expect(page.locator(".answer footer")).to_contain_text("Reached the token limit")
    expect(page.locator("#kv")).to_be_visible()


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
        button(page, "Stop").click()
    expect(page.locator(".answer footer")).to_contain_text("Stopped")
    expect(page.get_by_role("alert")).to_be_empty()
    expect(box(page)).to_have_value("Not yet")
    gate.open()
    assert_settles(server.llm)
    assert ask(page, "Go on")["messages"] == [user("Count"), assistant("One two"), user("Go on")]


def test_leaving_before_the_first_token(page, open_chat, hold):
    hold(open_chat("Hello"), 0)
    with page.expect_request(CHAT):
        send(page, "One")
    box(page).fill("Two")
    button(page, "Stop").click()
    expect(box(page)).to_have_value("One\n\nTwo")
    expect(page.get_by_role("log")).to_be_empty()

    with page.expect_request(CHAT):
        box(page).press("Enter")
    with page.expect_event("requestfailed"):
        button(page, "New chat").click()
    expect(button(page, "Send")).to_be_visible()
    expect(box(page)).to_have_value("")


def test_a_missing_or_wrong_key_leads_to_its_field(page, open_chat):
    page.set_viewport_size({"width": 375, "height": 667})
    open_chat("Hello", api_keys=["sesame"])
    key, alert = page.get_by_label("API key"), page.get_by_role("alert")
    expect(alert).to_contain_text("needs an API key")
    expect(key).to_be_focused()
    for wrong, problem in (("鍵", "cannot carry"), ("barley", "refused this API key")):
        key.fill(wrong)
        key.press("Enter")
        expect(alert).to_contain_text(problem)
    send(page, "Hi")
    expect(key).to_be_focused()
    expect(box(page)).to_have_value("Hi")

    key.fill("sesame")
    key.press("Enter")
    expect(page.get_by_label("Model")).to_have_value("model")
    expect(alert).to_be_empty()
    page.reload()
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
        expect(page.get_by_role("alert")).to_contain_text(problem)
        expect(top_p).to_be_focused()
        expect(box(page)).to_have_value("Hi")
    top_p.fill("1")
    assert ask(page, "Hi")["messages"] == [user("Hi")]
    expect(page.get_by_role("alert")).to_be_empty()


def test_an_error_in_the_stream_is_shown_beside_what_came(page, open_chat, hold):
    server = open_chat("One two three")
    gate = hold(server, 2)
    send(page, "Count")
    expect(answer(page)).to_have_text("One two")

    def fail(draws):
        raise GenerationError("the <b>wheel</b> broke")

    server.backend.sample = fail
    gate.open()
    expect(page.get_by_role("alert")).to_contain_text("the <b>wheel</b> broke")
    expect(answer(page)).to_have_text("One two")
    expect(page.locator(".answer footer")).to_contain_text("Interrupted")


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
    page.goto(smol_server.url)
    send(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text(problem)
    expect(box(page)).to_have_value("Hi")


def test_reasoning_is_folded_away(page, smol_server):
    deltas = [{"reasoning_content": "Let me "}, {"reasoning_content": "see."}, {"content": "Four"}]
    events = [*(json.dumps({"choices": [{"delta": delta}]}) for delta in deltas), "[DONE]"]
    page.route(CHAT, lambda route: route.fulfill(body="".join(f"data: {event}\r\n\r\n" for event in events)))
    page.goto(smol_server.url)
    ask(page, "Two and two?")
    expect(answer(page)).to_have_text("Four")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    assert ask(page, "Sure?")["messages"][1] == assistant("Four")


def test_hostile_output_stays_text(page, open_chat):
    inert = [
        "<script>document.title = 'ran'</script>",
        "<img src=stolen onerror=\"document.title = 'ran'\">",
        "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,d) <javascript:alert(1)>",
    ]
    server = open_chat("\n\n".join([*inert, '![image](http://127.0.0.1/stolen"onclick="a)']))
    requested = []
    page.on("request", lambda request: requested.append(request.url.removeprefix(server.url)))
    ask(page, inert[1])
    expect(page.locator(".question")).to_have_text(inert[1])
    expect(answer(page).locator("p")).to_have_text([*inert, "image"])
    link = answer(page).locator("p *")
    expect(link).to_have_attribute("href", "http://127.0.0.1/stolen%22onclick=%22a")
    expect(link).to_have_attribute("rel", "noopener noreferrer")
    assert not [url for url in requested if "stolen" in url]
    assert page.title() == "tokenmill"


def test_code_is_copied_with_or_without_the_clipboard_api(page, open_chat):
    open_chat("```c\nif (a < b)\n\treturn;\n```\n\n```\nsecond\n```")
    ask(page, "Code")
    button(page, "Copy").first.click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "if (a < b)\n\treturn;"
    page.evaluate("navigator.clipboard.writeText = undefined")
    button(page, "Copy").last.click()
    assert page.evaluate("navigator.clipboard.readText()") == "second"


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
    open_chat(f"{word}\n\n```\n{word}\n```\n\n|{word}|\n|-|", model={"names": [word]})
    button(page, "Settings").click()
    ask(page, word)
    expect(page.get_by_label("Seed")).to_be_hidden()
    expect(answer(page).locator("table")).to_be_visible()
    for part in ("html", "main"):
        assert page.locator(part).evaluate("part => part.scrollWidth") == 320
    expect(button(page, "Settings")).to_be_in_viewport(ratio=1)


def test_both_pages_work_behind_a_path_prefix(page, open_chat):
    server = open_chat("Hello")
    expect(page.get_by_label("Model")).to_have_value("model")

    def proxy(route):
        if "/prefix/" not in route.request.url:
            return route.abort()
        return route.continue_(url=route.request.url.replace("/prefix/", "/"))

    page.route("**/*", proxy)
    page.goto(f"{server.url}/prefix/")
    ask(page, "Hi")
    expect(answer(page)).to_have_text("Hello")
    expect(page.locator("#kv")).to_be_visible()
    page.goto(f"{server.url}/prefix/docs")
    expect(page.get_by_role("heading", name="/v1/completions")).to_be_visible()


def test_the_api_page_shows_every_route_and_request_field(page, smol_server):
    api = smol_server.http.get("/openapi.json").json()
    page.goto(f"{smol_server.url}/docs")
    routes = [f"{method.upper()} {path}" for path, methods in api["paths"].items() for method in methods]
    expect(page.get_by_role("heading", level=2)).to_have_text([*routes, "Objects"])

    chat = page.locator("#post-v1-chat-completions")
    expect(chat).to_contain_text(api["paths"]["/v1/chat/completions"]["post"]["summary"].replace("`", ""))
    fields = api["components"]["schemas"]["ChatFields"]["properties"]
    expect(chat.locator("#schema-ChatFields dt code")).to_have_text(sorted(fields, key=lambda name: name != "messages"))

    def row(name):
        return chat.locator("dl > div", has=page.locator("dt").get_by_text(name, exact=True))

    expect(row("messages")).to_contain_text("required")
    expect(row("temperature").locator(".type")).to_have_text("number | null")
    expect(row("stream")).to_contain_text("default false")
    expect(row("top_k")).to_contain_text(fields["top_k"]["description"].replace("`", ""))
    expect(page.locator("#schema-Error")).to_contain_text("param")
    anchors = page.locator("a[href^='#']").evaluate_all("links => links.map(link => link.hash.slice(1))")
    assert "schema-Error" in anchors
    assert set(anchors) <= set(page.locator("[id]").evaluate_all("parts => parts.map(part => part.id)"))


def test_images_are_added_removed_sent_and_kept(page, serve, tmp_path):
    def choose(*names):
        files = [{"name": name, "mimeType": "image/png", "buffer": contents[name]} for name in names]
        page.locator("#picker").set_input_files(files)

    def send(text):
        page.get_by_label("Message", exact=True).fill(text)
        with page.expect_request(CHAT) as request:
            page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        return request.value.post_data_json["messages"]

    contents = {"a.png": saved(noise(40, 20)), "b.png": saved(noise(9, 9)), "c.png": b"text"}
    with LLM(save_vision_model(tmp_path, "qwen3_vl"), limit_mm_per_prompt={"image": 1}) as llm:
        page.goto(serve(llm, model={"max_tokens_limit": 4}).url)
        choose("a.png", "b.png", "c.png")
        expect(page.get_by_role("alert")).to_contain_text("c.png is no image")
        send("What is it?")
        expect(page.get_by_role("alert")).to_contain_text("have 2 images")
        page.get_by_label("Remove b.png").click()
        [first] = send("What is it?")
        assert [part.get("image_url") for part in first["content"]] == [{"url": data_url(contents["a.png"])}, None]
        expect(page.get_by_label("Your message").get_by_role("img", name="a.png")).to_be_visible()
        expect(page.locator(".answer footer")).to_have_count(1)
        assert send("And?")[::2] == [first, {"role": "user", "content": "And?"}]
