"""The parts of the chat page, found as a screen reader would find them."""

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def alert(page):
    return page.get_by_role("alert")


def answer(page):
    return page.locator(".answer > div > .markdown").last


def facts(page):
    return page.locator(".facts").last


def questions(page):
    return page.locator(".question > div:first-child")


def titles(page):
    return page.get_by_role("navigation", name="Chats").get_by_role("link")


def visit(page, url):
    page.goto(url)
    expect(box(page)).to_be_focused()
    return page


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def requested(page, action):
    """Does something that asks for an answer, waits for its end, and returns the request's body."""
    with page.expect_request(CHAT) as sent:
        action()
    expect(button(page, "Send")).to_be_visible()
    return sent.value.post_data_json


def ask(page, text):
    return requested(page, lambda: send(page, text))


def attach(page, **files):
    """A keyword is a file's name, with an underscore for the dot."""
    types = {"png": "image/png", "jpg": "image/jpeg"}
    entries = [
        {
            "name": name.replace("_", "."),
            "mimeType": types.get(name[-3:], "application/octet-stream"),
            "buffer": content,
        }
        for name, content in files.items()
    ]
    page.locator("#picker").set_input_files(entries)


def await_saved(page):
    page.evaluate("""async () => {
      const { unsaved } = await import("./page/chat-state.js");
      await Promise.all([...unsaved.values()].map((chat) => chat.save()));
    }""")


def reload(page):
    await_saved(page)
    page.reload()
    expect(box(page)).to_be_focused()


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}
