"""Keeping, changing and finding conversations."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import watched_page
from tests.support.chat_page import (
    CHAT,
    alert,
    answer,
    ask,
    assistant,
    attach,
    await_saved,
    box,
    button,
    facts,
    questions,
    reload,
    requested,
    send,
    titles,
    user,
    visit,
)
from tests.support.vision import noise, saved

EXPORTED = Path(__file__).parents[2] / "data/chats-v1.json"


def say(server, tokenizer, text):
    server.backend._scripts = [[*tokenizer.encode(text), 2]]


def import_file(page, content):
    page.locator("#import-picker").set_input_files({"name": "x.json", "mimeType": "", "buffer": content})


def export(page, name):
    with page.expect_download() as download:
        button(page, name).press("Enter")
    return Path(download.value.path()).read_bytes()


def test_a_reload_and_a_new_chat_lose_nothing(page, open_chat):
    open_chat("*Yes*", model={"names": ["first", "second"]})
    page.get_by_label("Model", exact=True).select_option("second")
    page.get_by_label("System prompt").fill("Be brief.")
    ask(page, "One")
    attach(page, a_png=saved(noise(9, 9)), b_py=b"x = 1")
    expect(button(page, "Remove b.py")).to_be_visible()
    box(page).fill("Two")

    def expect_all_there():
        expect(questions(page)).to_have_text(["One"])
        expect(answer(page).locator("em")).to_have_text("Yes")
        expect(box(page)).to_have_value("Two")
        expect(page.get_by_role("img", name="a.png")).to_have_js_property("naturalWidth", 9)
        expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
        expect(page.get_by_label("Model", exact=True)).to_have_value("second")

    reload(page)
    expect_all_there()
    button(page, "New chat").click()
    expect(page.get_by_role("log")).to_be_empty()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    page.get_by_label("System prompt").fill("")
    assert ask(page, "Three")["messages"] == [user("Three")]
    expect(titles(page)).to_have_text(["Three", "One"])
    titles(page).last.click()
    expect_all_there()


def test_an_answer_goes_on_behind_another_chat_and_outlives_a_reload(page, open_chat, hold):
    gate = hold(open_chat("One two three"), 1)
    send(page, "Count")
    expect(answer(page)).to_have_text("One")
    button(page, "New chat").click()
    gate.allow(1)
    titles(page).click()
    expect(answer(page)).to_have_text("One two")
    page.evaluate("dispatchEvent(new Event('beforeunload'))")
    reload(page)
    expect(answer(page)).to_have_text("One two")
    expect(facts(page)).to_contain_text("Unfinished")
    expect(button(page, "Continue")).to_be_visible()


def test_search_rename_and_delete_with_undo(page, open_chat):
    open_chat("A lighthouse")
    attach(page, notes_txt=b"kept")
    ask(page, "First")
    button(page, "New chat").click()
    box(page).fill("Second")
    search = page.get_by_label("Search chats")
    for words, found in (("LIGHT first", ["First"]), ("notes.txt", ["First"]), ("sec", ["Draft: Second"]), ("?", [])):
        search.fill(words)
        expect(titles(page)).to_have_text(found)
    search.clear()

    for title, key in (("Dropped", "Escape"), ("<b>Sea</b>", "Enter")):
        button(page, "Rename First").press("Enter")
        page.keyboard.type(title)
        page.keyboard.press(key)
    titles(page).last.click()
    button(page, "Delete <b>Sea</b>").press("Enter")
    expect(titles(page)).to_have_text(["Draft: Second"])
    expect(button(page, "Undo")).to_be_focused()
    page.keyboard.press("Enter")
    reload(page)
    expect(titles(page)).to_have_text(["Draft: Second", "<b>Sea</b>"])
    assert "kept" in ask(page, "More")["messages"][0]["content"]

    button(page, "Delete <b>Sea</b>").press("Enter")
    expect(button(page, "Undo")).to_be_visible()
    url = page.url
    page.go_back()
    reload(page)
    expect(titles(page)).to_have_text(["Draft: Second"])
    assert (
        page.evaluate("import('./page/store.js').then(s => s.readFiles(location.hash.slice(1))).then(f => f.size)") == 0
    )
    assert page.url != url


def test_edit_regenerate_continue_and_delete_keep_the_earlier_versions(page, open_chat, tokenizer):
    server = open_chat("Red")
    ask(page, "One")
    ask(page, "Two")
    say(server, tokenizer, "Green and")
    page.get_by_label("Max tokens").fill("2")
    assert requested(page, button(page, "Regenerate").first.click)["messages"] == [user("One")]
    expect(questions(page)).to_have_text(["One"])
    say(server, tokenizer, " blue")
    sent = requested(page, button(page, "Continue").click)
    assert (sent["messages"], sent["continue_final_message"]) == ([user("One"), assistant("Green and")], True)
    expect(answer(page)).to_have_text("Green and blue")
    expect(page.locator(".versions")).to_contain_text("3 of 3")
    button(page, "Previous version").press("Enter")
    expect(answer(page)).to_have_text("Green and")
    page.keyboard.press("Enter")
    expect(questions(page)).to_have_text(["One", "Two"])

    button(page, "Edit your message").last.click()
    page.get_by_label("New text").fill("Deux")
    assert requested(page, button(page, "Save and send").click)["messages"] == [
        user("One"),
        assistant("Red"),
        user("Deux"),
    ]
    button(page, "Edit answer").last.click()
    page.get_by_label("New text").fill("Bleu")
    page.keyboard.press("Enter")
    expect(facts(page)).to_have_text("model · Edited")

    button(page, "Delete this turn").first.click()
    expect(questions(page)).to_have_text(["Deux"])
    button(page, "Undo").click()
    reload(page)
    expect(page.locator(".versions > span")).to_have_text(["1 of 3", "2 of 2", "2 of 2"])
    button(page, "Delete this turn").first.click()
    assert ask(page, "Trois")["messages"] == [user("Deux"), assistant("Bleu"), user("Trois")]


def test_an_edit_an_undo_and_a_system_prompt_outlive_a_look_at_another_chat(page, open_chat):
    open_chat("Yes")
    attach(page, a_txt=b"kept")
    ask(page, "One")
    ask(page, "Two")
    button(page, "Delete this turn").first.click()
    button(page, "Edit answer").click()
    page.get_by_label("New text").fill("No")
    button(page, "New chat").click()
    page.get_by_label("System prompt").fill("Be brief.")
    titles(page).click()
    button(page, "Save").click()
    button(page, "Undo").click()
    first, *others = ask(page, "Three")["messages"]
    assert "kept" in first["content"]
    assert others == [assistant("Yes"), user("Two"), assistant("No"), user("Three")]
    button(page, "New chat").click()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")


def test_a_question_whose_answer_failed_can_be_answered(page, open_chat):
    open_chat("Yes")
    ask(page, "One")
    page.route(CHAT, lambda route: route.abort())
    button(page, "Edit your message").click()
    page.get_by_label("New text").fill("Two")
    requested(page, button(page, "Save and send").click)
    page.unroute_all()
    assert requested(page, button(page, "Answer this message").click)["messages"] == [user("Two")]


def test_an_answer_is_copied_and_shown_raw_with_or_without_the_clipboard_api(page, open_chat):
    text = "# A\n\n```c\nif (a < b)\n\treturn;\n```"
    open_chat(text)
    ask(page, "Code")
    button(page, "Copy code").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "if (a < b)\n\treturn;"
    page.evaluate("navigator.clipboard.writeText = undefined")
    button(page, "Copy answer").click()
    assert page.evaluate("navigator.clipboard.readText()") == text
    button(page, "Raw text").click()
    assert page.locator(".raw").inner_text() == text
    expect(answer(page)).to_be_hidden()


def test_two_tabs_never_overwrite_each_other(page, context, open_chat):
    open_chat("Yes")
    ask(page, "One")
    with watched_page(context) as other, watched_page(context) as deaf:
        ask(visit(other, page.url), "Two")
        expect(questions(page)).to_have_text(["One", "Two"])
        # A tab that is frozen in the background hears of no change before it makes its own.
        deaf.add_init_script("BroadcastChannel.prototype.addEventListener = () => {}")
        visit(deaf, page.url)
        ask(page, "Three")
        page.get_by_label("Seed").fill("1")
        await_saved(page)
        requested(deaf, button(deaf, "Regenerate").last.click)
        expect(questions(page)).to_have_text(["One", "Two"])
        expect(deaf.get_by_label("Seed")).to_have_value("1")
        box(page).fill("Mine")
        expect(box(other)).to_have_value("Mine")
        box(deaf).fill("Yours")
        expect(box(page)).to_have_value("Mine\n\nYours")
        button(page, "Previous version").click()
        expect(questions(other)).to_have_text(["One", "Two", "Three"])

        button(other, "Delete One").press("Enter")
        button(page, "Keep it").click()
        expect(titles(other)).to_have_text(["One"])


def test_a_full_store_is_reported_and_nothing_is_lost(page, open_chat):
    open_chat("Yes")
    page.evaluate("""() => {
      const put = IDBObjectStore.prototype.put;
      IDBObjectStore.prototype.put = function (value) {
        if (!window.hasRoom) throw new DOMException("", "QuotaExceededError");
        return put.call(this, value);
      };
    }""")
    ask(page, "One")
    expect(alert(page)).to_contain_text("storage is full")
    button(page, "New chat").click()
    titles(page).click()
    expect(answer(page)).to_have_text("Yes")
    assert [message["content"] for message in json.loads(export(page, "Export all"))["chats"][0]["messages"]] == [
        "One",
        "Yes",
    ]
    page.evaluate("window.hasRoom = true")
    box(page).fill("Two")
    expect(alert(page)).to_be_empty()
    reload(page)
    expect(questions(page)).to_have_text(["One"])


def test_chats_of_a_newer_version_are_left_alone(page, scripted_server):
    server = scripted_server("Yes")
    page.goto(f"{server.url}/health")
    page.evaluate("new Promise(done => indexedDB.open('tokenmill', 99).onsuccess = done)")
    visit(page, server.url)
    expect(alert(page)).to_contain_text("A newer tokenmill saved")
    ask(page, "One")
    expect(answer(page)).to_have_text("Yes")


def test_a_file_of_version_1_is_imported_and_exported_whole(page, open_chat):
    open_chat("Yes")
    content = EXPORTED.read_bytes()
    import_file(page, b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    titles(page).click()
    expect(answer(page)).to_have_text("A dot.")
    expect(page.get_by_role("img", name="dot.png")).to_have_js_property("naturalWidth", 1)
    assert json.loads(export(page, "Export Dots")) == json.loads(content)
    import_file(page, content)
    expect(page.get_by_role("status")).to_contain_text("here already")
    box(page).fill("Changed")
    await_saved(page)
    import_file(page, content)
    expect(titles(page)).to_have_text(["Dots", "Dots"])
    expect(box(page)).to_have_value("Changed")


def test_a_file_that_does_not_fit_is_refused_by_its_cause(page, open_chat):
    open_chat("Yes")
    text = EXPORTED.read_text()
    for content, problem in (
        (text[:-9].encode(), "not JSON"),
        (b"[]", "holds no chats"),
        (text.replace('"version": 1', '"version": 2').encode(), "newer tokenmill"),
        (text.replace("data:image/png;base64,", "http://127.0.0.1/").encode(), "damaged in chat 1"),
        (b"null", "holds no chats"),
        (text.replace('"A dot."', "7").encode(), "damaged in chat 1"),
    ):
        import_file(page, content)
        expect(alert(page)).to_contain_text(problem)
    expect(titles(page)).to_have_count(0)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_phone_and_by_keyboard_every_control_has_a_name(page, open_chat, scheme):
    page.set_viewport_size({"width": 375, "height": 667})
    page.emulate_media(color_scheme=scheme)
    open_chat("```py\nx = 1\n```")
    ask(page, "One")
    brightness = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] > 128"
    assert page.evaluate(brightness) == (scheme == "light")
    for toggle, first in (("Chats", "Search chats"), ("Settings", "System prompt")):
        button(page, toggle).press("Enter")
        page.keyboard.press("Tab")
        expect(page.get_by_label(first)).to_be_focused()
        assert page.get_by_role("main").evaluate("main => main.inert")
        controls = re.findall(
            r"- (?:button|textbox|searchbox|combobox|link|meter)\b(.*)", page.locator("body").aria_snapshot()
        )
        assert len(controls) > 10
        assert all(re.match(r' "\w', control) for control in controls), controls
        page.keyboard.press("Escape")
        expect(button(page, toggle)).to_be_focused()
        expect(page.get_by_label(first)).to_be_hidden()
