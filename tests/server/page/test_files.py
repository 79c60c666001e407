"""Images and text files that go with a message."""

import base64
import io

from PIL import Image
from playwright.sync_api import expect

from tests.support.chat_page import alert, ask, attach, box, button, requested, user, visit
from tests.support.vision import data_url, noise, save_vision_model, saved
from tokenmill import LLM


def images_of(message):
    return [part["image_url"]["url"] for part in message["content"] if "image_url" in part]


def test_text_files_are_sent_clean_or_refused_by_their_cause(page, open_chat):
    open_chat("Yes")
    for name, content in (("wide_txt", "text".encode("utf-16")), ("old_txt", b"caf\xe9"), ("a_pdf", b"%PDF\0")):
        attach(page, **{name: content})
        expect(alert(page)).to_contain_text(f"{name.replace('_', '.')} is neither an image nor UTF-8 text")
    attach(page, a_py=b"\xef\xbb\xbfif x:\r\n\ty()\r\n", b_md=b"```\n", c_png=b"text")
    expect(alert(page)).to_contain_text("c.png is no image")
    assert ask(page, "Why?")["messages"] == [user("a.py:\n```\nif x:\n\ty()\n```\n\nb.md:\n````\n```\n````\n\nWhy?")]
    expect(page.get_by_role("article", name="Your message").get_by_text("a.py")).to_be_visible()


def test_files_are_pasted_and_dropped_up_to_a_size(page, open_chat):
    open_chat("Yes")
    box(page).evaluate("""(box) => {
      const holding = (name, size) => {
        const data = new DataTransfer();
        data.items.add(new File(["x".repeat(size)], name));
        return data;
      };
      box.dispatchEvent(new ClipboardEvent("paste", { clipboardData: holding("a.txt", 1) }));
      document.dispatchEvent(new DragEvent("drop", { dataTransfer: holding("b.txt", 2 ** 22) }));
      document.dispatchEvent(new DragEvent("drop", { dataTransfer: holding("c.txt", 2 ** 22 + 1) }));
    }""")
    expect(alert(page)).to_contain_text("c.txt is over 4 MiB")
    expect(page.locator("#files button")).to_have_text(["a.txt", "b.txt"])


def test_images_are_shrunk_and_never_a_dead_end(page, serve, tmp_path):
    small, photo = saved(noise(40, 20)), tmp_path / "photo.jpg"
    exif = Image.Exif()
    exif[0x112] = 6  # the camera was held upright
    noise(3200, 2000).save(photo, "JPEG", quality=100, exif=exif)
    options = {"limit_mm_per_prompt": {"image": 3}, "mm_processor_kwargs": {"max_pixels": 4096}}
    with LLM(save_vision_model(tmp_path / "model", "qwen3_vl"), **options) as llm:
        assert 3 * photo.stat().st_size > 2**24
        visit(page, serve(llm, model={"max_tokens_limit": 4}, max_request_bytes=2**24).url)
        attach(page, a_png=small, b_png=small)
        button(page, "Remove b.png").click()
        [first] = ask(page, "What is it?")["messages"]
        assert images_of(first) == [data_url(small)]
        expect(page.get_by_role("article", name="Your message").get_by_role("img", name="a.png")).to_be_visible()

        page.locator("#picker").set_input_files([photo] * 3)
        assert ask(page, "And these?")["messages"][0] == first
        expect(alert(page)).to_contain_text("more images than the server's limit of 3")
        [second] = requested(page, button(page, "Go on without the older messages").click)["messages"]
        sent = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in images_of(second)]
        assert [(image.format, image.size) for image in sent] == [("JPEG", (960, 1536))] * 3
        expect(alert(page)).to_be_empty()


def test_a_text_model_goes_on_without_the_earlier_images(page, open_chat):
    server = open_chat("Yes")
    [entry] = server.http.get("/v1/models").json()["data"]
    assert entry["input_modalities"] == ["text"]
    attach(page, a_png=saved(noise(9, 9)))
    box(page).fill("One")
    box(page).press("Enter")
    expect(alert(page)).to_contain_text("does not read images. Choose a model that does, or remove the image")
    expect(button(page, "Remove a.png")).to_be_visible()

    # For one turn, the server has a model that reads images.
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [entry | {"input_modalities": ["image"]}]}))
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=server.chat("One", stream=True).text))
    requested(page, button(page, "Send").click)
    page.unroute_all()
    without = user("[The image a.png is left out.]\n\nOne")
    assert requested(page, button(page, "Regenerate").click)["messages"] == [without]
    assert ask(page, "Two")["messages"][0] == without
    expect(page.get_by_role("status")).to_contain_text("the earlier ones are left out")
    expect(alert(page)).to_be_empty()
