"""Headless Chromium, for the web page's tests."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 30_000


@contextmanager
def chromium():
    """Hold it for one module at most: `asyncio.run` fails while Playwright's loop occupies the thread."""
    executable = shutil.which("chromium")
    if not executable:
        pytest.skip("the web page's tests need `chromium` on the PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@contextmanager
def watched_page(opener):
    """A tab that must see no uncaught error, and nothing that the content security policy had to block.

    A browser opens it in a context of its own, which is slower than a tab in a given context.
    """
    page = opener.new_page()
    faults = []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda line: faults.append(line.text) if "Content Security Policy" in line.text else None)
    yield page
    page.close()
    assert not faults
