"""Requests with many sequences or large answers: their share of the queue, of memory and of the event loop."""

import asyncio
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.scripted import Gate, assert_settles, wait_until
from tests.support.serving import answer, events, refusal
from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.server import listener, pacing
from tokenmill.server.json_encoding import encode_in_pieces
from tokenmill.server.openai.envelope import LogprobWriter
from tokenmill.server.outbox import Outbox
from tokenmill.server.reply import Dialect
from tokenmill.server.settings import Settings

SMALL_MEMORY = {"max_request_memory": 2**22}


def test_a_request_that_fills_the_queue_shuts_out_only_other_large_ones(scripted_server):
    server = scripted_server([5], max_pending_seqs=8)
    gate = Gate(server.backend, 1)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.complete, ["a"] * 8, max_tokens=1)
        assert gate.reached.wait(60)
        assert refusal(server.complete(["a"] * 5), 429)["code"] == "queue_full"
        small = pool.submit(server.complete, "a", n=4, max_tokens=1)
        wait_until(lambda: server.service.pending_seqs == 12)
        gate.opened.set()
    assert [len(answer(done.result())["choices"]) for done in (large, small)] == [8, 4]


def test_small_requests_leave_room_for_a_large_one_but_are_limited_in_number(scripted_server):
    server = scripted_server([5], max_pending_seqs=3)
    gate = Gate(server.backend, 1)
    with ExitStack() as connections:
        for n, total in ((1, 1), (3, 4), (1, 5)):
            connections.enter_context(server.send_only("/v1/completions", {"prompt": "a", "n": n}))
            wait_until(lambda total=total: server.service.pending_seqs == total)
        assert refusal(server.complete("a"), 429)["code"] == "queue_full"
        gate.opened.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_sequence_gives_its_place_back_when_it_ends(scripted_server, stream):
    server = scripted_server([2], [5], [2], [5], [2])
    gate = Gate(server.backend, 4)
    with server.send_only("/v1/completions", {"prompt": "a", "n": 5, "stream": stream}):
        assert gate.reached.wait(60)
        wait_until(lambda: server.service.pending_seqs == 2)
        gate.opened.set()
    wait_until(lambda: not server.service.pending_seqs)


def test_a_reader_is_not_blamed_when_the_event_loop_falls_behind(scripted_server, monkeypatch):
    server, frame = scripted_server([5], max_backlog=10), Dialect.frame

    def frame_late(dialect, event):
        assert_settles(server.llm)
        return frame(dialect, event)

    monkeypatch.setattr(Dialect, "frame", frame_late)
    assert len(events(server.complete("Hi", stream=True, max_tokens=100))) == 100


def test_the_outbox_joins_small_pieces_cuts_large_ones_and_loses_none_when_cancelled():
    async def write(pieces):
        async def send(message):
            if len(bodies) == 1 and not is_reading:
                await asyncio.Event().wait()
            bodies.append(message["body"])

        bodies, is_reading = [], False
        outbox = Outbox(send, Settings())
        outbox.add(pieces)
        stuck = asyncio.create_task(outbox.flush())
        for _ in range(3):
            await asyncio.sleep(0)
        assert stuck.cancel()
        is_reading = True
        await outbox.flush(last=True)
        return bodies

    rng = random.Random(0)
    pieces = [rng.randbytes(rng.choice([0, 1, 200, 200, 2**17, 300_000])) for _ in range(40)]
    bodies = asyncio.run(write(pieces))
    assert b"".join(bodies) == b"".join(pieces)
    assert {len(body) for body in bodies[:-1]} == {2**17}


@pytest.mark.parametrize("length", [0, 1, 16, 17, 100])
def test_json_in_pieces_is_the_same_json(length):
    def value(sequence):
        rows = [{"é": sequence([number, None])} for number in range(length)]
        return {"a": {}, 'b"': {"rows": sequence(rows), "c": [1.5]}, "d": sequence(range(length))}

    assert json.loads(b"".join(encode_in_pieces(value(iter)))) == value(list)


@pytest.mark.parametrize("stream", [False, True])
def test_the_event_loop_turns_while_a_large_choice_is_encoded(scripted_server, monkeypatch, stream):
    def watched(writer, row):
        since_turn.append(row)
        counts.append(len(since_turn))
        asyncio.get_running_loop().call_soon(since_turn.clear)
        return by_name(writer, row)

    server, by_name, since_turn, counts = scripted_server([5]), LogprobWriter._by_name, [], []
    monkeypatch.setattr(LogprobWriter, "_by_name", watched)
    monkeypatch.setattr(pacing, "_SLICE_SECONDS", 0)
    response = server.complete([7] * 400, max_tokens=1, echo=True, logprobs=0, stream=stream)
    [choice] = (events(response)[0] if stream else answer(response))["choices"]
    assert [len(column) for column in choice["logprobs"].values()] == [401] * 4
    assert len(counts) == 400
    assert max(counts) <= 32


def test_busy_requests_share_the_turns_of_the_event_loop(monkeypatch):
    async def work(name, pacer):
        for _ in range(20):
            await pacer.pace()
            done.append(name)

    async def count_per_turn():
        busy_requests, counts = asyncio.Lock(), []
        working = asyncio.gather(*(work(name, pacing.Pacer(busy_requests)) for name in range(10)))
        while not working.done():
            before = len(done)
            await asyncio.sleep(0)
            counts.append(len(done) - before)
        return counts

    done = []
    monkeypatch.setattr(pacing, "_SLICE_SECONDS", 0)
    assert max(asyncio.run(count_per_turn())[1:]) == 2  # the work of one request
    assert set(done[10:30]) == set(range(10))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [[7] * 400] * 2, "prompt_logprobs": 20, "max_tokens": 1, "stream": True}, "prompt"),
        ({"prompt": [7] * 100, "echo": True, "logprobs": 20, "n": 64, "max_tokens": 1}, "max_tokens"),
        ({"prompt": "a", "logprobs": 20, "n": 4, "max_tokens": 400, "ignore_eos": True}, "max_tokens"),
        ({"prompt": ["a"] * 100, "logprobs": 20, "max_tokens": 400, "min_tokens": 100}, "max_tokens"),
    ],
)
def test_an_answer_that_is_sure_to_be_too_large_is_refused_before_the_work(scripted_server, fields, param):
    server = scripted_server([5], **SMALL_MEMORY)
    error = refusal(server.complete(**fields))
    assert (error["param"], server.backend.steps) == (param, [])
    assert "--max-request-memory" in error["message"]


def test_an_answer_that_may_be_short_is_counted_as_it_grows(scripted_server):
    asked, before = {"logprobs": True, "top_logprobs": 20, "n": 8}, REQUEST_MEMORY.held_bytes
    assert len(answer(scripted_server("Yes", **SMALL_MEMORY).chat("Hi", **asked))["choices"]) == 8
    server = scripted_server([5], **SMALL_MEMORY)
    assert "of memory" in refusal(server.chat("Hi", **asked))["message"]
    assert_settles(server.llm)
    assert REQUEST_MEMORY.held_bytes == before


def test_what_has_been_streamed_no_longer_counts(scripted_server):
    server, may_step = scripted_server([5], **SMALL_MEMORY), threading.Semaphore(8)
    server.backend.before_step = lambda number: may_step.acquire(timeout=60)
    asked = {"prompt": "a", "n": 8, "logprobs": 20, "max_tokens": 100, "ignore_eos": True}
    assert "of memory" in refusal(server.complete(**asked))["message"]
    chunks = server.sdk.completions.create(model="model", prompt="a", stream=True, extra_body=asked)
    for count, _ in enumerate(chunks, 1):
        if count % 8 == 0:
            may_step.release()
    assert count == 800


def test_choices_that_have_ended_count_only_as_json(scripted_server):
    server = scripted_server([5], options={"max_num_seqs": 2}, **SMALL_MEMORY)
    server.backend.before_step = lambda number: server.http.get("/health")  # so the event loop keeps up
    assert len(answer(server.complete(["a"] * 50, logprobs=20, max_tokens=10))["choices"]) == 50


def test_an_unread_answer_gives_up_its_memory_and_then_its_connection(scripted_server, monkeypatch):
    def made(connection, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection_made(connection, transport)
        connections.append(connection)

    server, before, connections = scripted_server([5], reader_timeout=0.01), REQUEST_MEMORY.held_bytes, []
    connection_made = listener._Connection.connection_made
    monkeypatch.setattr(listener._Connection, "connection_made", made)
    gate = Gate(server.backend, 1)
    with server.send_only(
        "/v1/completions", {"prompt": [7] * 400, "echo": True, "logprobs": 0, "n": 128, "max_tokens": 1}
    ):
        assert gate.reached.wait(60)
        unread = connections[-1]
        unread.timeout_keep_alive = 1
        gate.opened.set()
        wait_until(lambda: not server.service.pending_seqs and REQUEST_MEMORY.held_bytes == before)
        wait_until(lambda: unread not in unread.server_state.connections)
