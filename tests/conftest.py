import gc
import itertools
import logging
import os
import shutil
import socket
import threading
from contextlib import ExitStack

import hypothesis
import pytest

from tests.support import checkpoints
from tests.support.scripted import ScriptedBackend, wait_until
from tests.support.serving import Client, server_process
from tokenmill import LLM
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.engine import loading
from tokenmill.text.tokenizer import Tokenizer

if not os.environ.get("TOKENMILL_TEST_GPU"):  # before anything imports Triton
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or closing each model would look through all of PyTorch's and transformers' objects


@pytest.fixture(scope="session", autouse=True)
def private_weight_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENMILL_CACHE", str(folder))
        patch.setenv("OLLAMA_MODELS", str(folder / "no-ollama"))
        yield
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def own_loggers():
    """A command that runs in this process sets them up for itself."""
    loggers = map(logging.getLogger, ("tokenmill", "uvicorn", "asyncio"))
    saved, excepthook = [(logger, logger.handlers, logger.level) for logger in loggers], threading.excepthook
    yield
    threading.excepthook = excepthook
    for logger, handlers, level in saved:
        logger.handlers = handlers
        logger.setLevel(level)


@pytest.fixture(scope="session")
def smol():
    with LLM(checkpoints.SMOL) as llm:
        yield llm


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer(open_checkpoint(checkpoints.SMOL))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama with SmolLM2's tokenizer. Tests that edit it use `folder`."""
    return checkpoints.save_random_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(tiny, tmp_path):
    return checkpoints.copy(tiny, tmp_path / "model")


@pytest.fixture
def scripted(tiny, monkeypatch):
    """Makes an engine whose choices emit the given tokens, and returns it with its backend."""
    opened = []

    def make(*scripts, model=tiny, kind=LLM, **options):
        backend = ScriptedBackend(scripts)
        monkeypatch.setattr(loading, "open_backend", lambda *_: backend)
        opened.append(kind(model, **{"enable_speculation": False} | options))  # so that its steps are known
        return opened[-1], backend

    yield make
    for llm in opened:
        llm.close()


@pytest.fixture
def ovms(tmp_path):
    """Starts `tokenmill ovms` on loopback, and gives a client once it is ready. Its `log` is a path."""
    numbers = itertools.count()

    def start(*arguments, env=None, key=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = ["--rest_bind_address", "127.0.0.1", "--rest_port", probe.getsockname()[1]]
        log = tmp_path / f"log{next(numbers)}"
        process, url = stack.enter_context(server_process(log, "ovms", *address, *arguments, env=env))
        client = Client(url, key, "/v3")
        stack.callback(client.close)
        wait_until(lambda: client.http.get("/v2/health/ready").status_code == 200)
        client.process, client.log = process, log
        return client

    with ExitStack() as stack:
        yield start
