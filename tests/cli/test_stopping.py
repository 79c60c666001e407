"""A server ends on a signal, though one of its threads never would."""

import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support import stuck_server
from tests.support.ranks import children_of, is_gone
from tests.support.scripted import wait_until
from tests.support.serving import Client, server_process

STEP = "tokenmill.engine.model_runner.ModelRunner.execute"
LOAD = "tokenmill.api.loaded_model.LoadedModel.__init__"
ON_EVENT_LOOP = "tokenmill.server.service.Call.reserve"
IN_WORKER = "tokenmill.api.loaded_model.LoadedModel.prepare_prompt"
FOR_EVER = 10**6


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def command(function, fault):
    return [sys.executable, "-P", stuck_server.__file__, function, fault]


@pytest.fixture
def serve_stuck(tiny, log):
    """Starts a server, and sends the request that meets its fault. Returns the process and the connection."""

    def start(function, fault, *flags):
        arguments = ["serve", tiny, "--port", 0, *flags]
        process, url = stack.enter_context(server_process(log, *arguments, command=command(function, fault)))
        return process, stack.enter_context(Client(url).send_only("/v1/completions", {"prompt": "Hi"}))

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(("function", "fault"), [(ON_EVENT_LOOP, "block"), (IN_WORKER, "hold_gil")])
def test_it_exits_after_the_timeout(serve_stuck, log, function, fault):
    process, _ = serve_stuck(function, fault, "--shutdown-timeout", 0)
    wait_until(lambda: "stuck\n" in log.read_text())
    process.terminate()
    assert process.wait(60) == 0


def test_a_second_signal_does_not_wait_for_the_timeout(serve_stuck, log):
    process, _ = serve_stuck(STEP, "hold_gil", "--shutdown-timeout", FOR_EVER)
    wait_until(lambda: "stuck\n" in log.read_text())
    process.terminate()
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0


def test_a_stuck_step_fails_its_request_and_leaves_no_ranks(serve_stuck, log):
    process, connection = serve_stuck(STEP, "block", "--shutdown-timeout", 0, "-tp", 2)
    wait_until(lambda: "stuck\n" in log.read_text())
    ranks = children_of(process.pid)
    process.terminate()
    assert b"shutting_down" in connection.makefile("rb").read()
    assert (process.wait(60), len(ranks)) == (0, 2)
    wait_until(lambda: all(map(is_gone, ranks)))


def test_a_signal_is_heard_when_the_loops_wakeup_socket_is_full(serve_stuck, log):
    process, _ = serve_stuck(ON_EVENT_LOOP, "signal_with_full_wakeup_socket", "--shutdown-timeout", FOR_EVER)
    assert process.wait(60) == 0
    assert "stopping" in log.read_text()


def test_ovms_does_not_wait_for_a_model_that_is_loading(tiny, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--rest_bind_address", "127.0.0.1", "--rest_port", probe.getsockname()[1]]
    arguments = ["ovms", "--model_name", "m", "--model_path", tiny, "--task", "text_generation", *address]
    with server_process(log, *arguments, command=command(LOAD, "block")) as (process, _):
        wait_until(lambda: "stuck\n" in log.read_text())
        process.terminate()
        assert process.wait(60) == 0


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_a_load_in_a_native_call(tiny, number, code):
    with subprocess.Popen(
        [*command(LOAD, "hold_gil"), "serve", tiny, "--port", "0"], stderr=subprocess.PIPE
    ) as process:
        try:
            assert b"stuck\n" in process.stderr
            process.send_signal(number)
            assert process.wait(60) == code
        finally:
            process.kill()
