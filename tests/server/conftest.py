import pytest

from tests.support.serving import ThreadedServer
from tokenmill import LLM


@pytest.fixture(scope="session")
def smol_server(smol):
    server = ThreadedServer(smol)
    yield server
    server.close()


@pytest.fixture(scope="module")
def tiny_server(tiny):
    """Its weights are random, so an answer has a shape only where a grammar gives it one."""
    with LLM(tiny, threads=1) as llm:
        server = ThreadedServer(llm)
        yield server
        server.close()


@pytest.fixture
def serve():
    """Serves an `LLM`, with any settings."""
    servers = []

    def start(llm, **settings):
        servers.append(ThreadedServer(llm, **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def scripted_server(scripted, serve, tokenizer):
    """A server whose choice i says script i: token ids, or a text and then the end. Its `backend` is at hand."""

    def start(*scripts, options=None, **settings):
        scripts = [[*tokenizer.encode(script), 2] if isinstance(script, str) else script for script in scripts]
        llm, backend = scripted(*scripts, **options or {})
        server = serve(llm, **settings)
        server.backend = backend
        return server

    return start
