"""What the health routes and the log say when something fails."""

import asyncio
import gc
import logging
import pickle
import re
import threading

import pytest

from tests.support.scripted import wait_until
from tests.support.serving import NAME, TIMED_LINE, answer, refusal
from tokenmill import ModelLoadError
from tokenmill.cli.reporting import route_server_logs
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_plans import ModelPlan
from tokenmill.tracebacks import as_remote_error, format_traceback

SECRET = "my private words"
HEALTH_ROUTES = ("/health", "/ping", "/v2/health/ready")


class Panic(BaseException):
    """Stands for a panic in a Rust library."""


def statuses(server, *paths):
    return [server.http.get(path).status_code for path in paths]


def raised(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    raise AssertionError


def test_health_is_red_while_no_model_of_a_config_can_be_served(ovms, tiny, tmp_path):
    def serve_only(*folders):
        entries = ", ".join(f'{{"config": {{"name": "{f.name}", "base_path": "{f}"}}}}' for f in folders)
        config.write_text(f'{{"model_config_list": [{entries}]}}')
        server.http.post("/v1/config/reload")

    (config := tmp_path / "config.json").write_text('{"model_config_list": []}')
    server = ovms("--config_path", config, "--file_system_poll_wait_seconds", "0")
    assert statuses(server, *HEALTH_ROUTES) == [503, 503, 200]
    serve_only(tmp_path / "absent")
    assert statuses(server, *HEALTH_ROUTES, "/v2/models/absent/ready", "/v2/health/live") == [503, 503, 503, 503, 200]
    serve_only(tmp_path / "absent", tiny)
    assert statuses(server, *HEALTH_ROUTES) == [200, 200, 200]
    serve_only(tmp_path / "absent")
    assert statuses(server, *HEALTH_ROUTES) == [503, 503, 503]
    assert all(re.match(TIMED_LINE, line) for line in server.log.read_text().splitlines())


def test_health_is_red_once_the_engine_has_died(scripted_server):
    server = scripted_server([5])
    engine = server.llm._model.engine
    engine._thread.post(lambda: 1 / 0)
    wait_until(lambda: engine._thread.is_closed)
    assert statuses(server, *HEALTH_ROUTES, f"/v2/models/{NAME}/ready") == [503] * 4


def test_a_500_has_its_traceback_without_the_prompt_and_a_400_has_none(scripted_server, monkeypatch, capsys):
    server = scripted_server([5])
    route_server_logs(logging.INFO)
    refusal(server.complete(SECRET, max_tokens="many"))
    assert "Traceback" not in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(server.llm._model, "prepare_prompt", lambda *_, **__: int(SECRET))
        refusal(server.complete(SECRET), 500)
    log = capsys.readouterr().err
    assert re.search(r"Traceback.*in <lambda>.*ValueError: invalid literal", log, re.DOTALL)
    assert SECRET not in log
    answer(server.complete(SECRET, max_tokens=1))


def test_no_link_of_a_traceback_quotes_a_value():
    def fail_twice():
        try:
            {}[SECRET]
        except KeyError:
            raise ExceptionGroup("both", [raised(float, SECRET * 50), raised(int, SECRET.encode() * 50)]) from error

    error = raised(float, f"it's {SECRET}")
    for failure in (raised(fail_twice), pickle.loads(pickle.dumps(as_remote_error(raised(fail_twice))))):
        text = format_traceback(failure)
        assert "in fail_twice" in text
        assert text.count("ValueError") == 3
        assert SECRET not in text
    assert "has no attribute 'size'" in format_traceback(raised(getattr, None, "size"))


@pytest.mark.parametrize("error", [ModelLoadError("it is missing"), ZeroDivisionError("a bug"), Panic("a bug")])
def test_only_a_load_that_fails_unexpectedly_has_a_traceback(error, caplog):
    def load():
        raise error

    manager = ModelManager(lambda: [ModelPlan("a", 1, load)])
    asyncio.run(manager.update())
    assert str(error) in manager.faults["a"]
    assert ("Traceback" in caplog.text) == (not isinstance(error, ModelLoadError))


def test_the_watcher_outlives_an_unexpected_failure_and_logs_it_once(caplog):
    outcomes = [ZeroDivisionError("a bug")] * 3

    def read_plans():
        if outcomes:
            raise outcomes.pop()
        return []

    async def watch():
        manager = ModelManager(read_plans)
        watching = asyncio.create_task(manager.watch(0))
        while not (manager.is_ready or watching.done()):
            await asyncio.sleep(0)
        assert watching.cancel()

    asyncio.run(watch())
    assert caplog.text.count("Traceback") == 1


def test_threads_and_tasks_that_fail_reach_stderr_and_the_log_file(tmp_path, capsys):
    async def fail_in_a_task():
        raise ZeroDivisionError

    async def forget_a_task():
        await asyncio.wait([asyncio.create_task(fail_in_a_task())])

    def fail_in_a_thread():
        raise ZeroDivisionError("two\nlines\x1b")

    route_server_logs(logging.INFO, str(tmp_path / "log"))
    asyncio.run(forget_a_task())
    gc.collect()
    (thread := threading.Thread(target=fail_in_a_thread)).start()
    thread.join()
    for name in ("tokenmill", "uvicorn", "asyncio"):
        logging.getLogger(name).handlers[-1].close()
    in_file = [f"tokenmill: {line}" for line in (tmp_path / "log").read_text().splitlines()]
    assert capsys.readouterr().err.splitlines() == in_file
    assert all(re.match(TIMED_LINE, line) and line.isprintable() for line in in_file)
    assert re.search("in fail_in_a_task.*in fail_in_a_thread", "".join(in_file))
