import threading

import pytest

from tests.support.browser import chromium, watched_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def context(browser):
    """Each test has a store of its own."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        yield context


@pytest.fixture
def page(context):
    with watched_page(context) as page:
        yield page


@pytest.fixture
def open_chat(page, scripted_server):
    def start(script, **settings):
        server = scripted_server(script, **settings)
        page.goto(server.url)
        page.wait_for_selector("body:not([inert])")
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
