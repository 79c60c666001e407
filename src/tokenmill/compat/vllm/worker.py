"""Answers libvllm's calls with one engine."""

import asyncio
import logging
import os
import socket
from array import array
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import cached_property, partial
from importlib.metadata import version
from queue import SimpleQueue
from typing import TYPE_CHECKING

from tokenmill.api.client import load
from tokenmill.api.inputs import Prepared
from tokenmill.api.outputs import gather
from tokenmill.api.submission import AsyncSubmission
from tokenmill.api.tasks import WrongTaskError
from tokenmill.compat.vllm.params import C_NAMES, STRUCTURED_NAMES, Struct, model_params, sampling_params
from tokenmill.compat.vllm.wire import encode_message, read_message
from tokenmill.engine.events import Text
from tokenmill.errors import GenerationError, InvalidInputError, ModelLoadError, TokenmillError, renaming
from tokenmill.workers import run_in_worker

if TYPE_CHECKING:
    from tokenmill.checkpoint.tensors import Floats
    from tokenmill.compat.vllm.chat import ChatHandler

logger = logging.getLogger(__name__)

Replies = AsyncGenerator[Sequence[str | bytes], None]

_INVALID_ARGUMENT, _MODEL_LOAD, _RUNTIME, _UNKNOWN = "1234"
_HOST_CHECK_SECONDS = 1
_CERTAIN = 1e30  # stands for an infinite logit, and stays finite at any temperature


async def serve(channel: socket.socket) -> None:
    """Answers calls until the host program closes the socket or exits."""
    reader, writer = await asyncio.open_connection(sock=channel)
    tasks = [asyncio.create_task(work) for work in (_Worker(writer).handle_messages(reader), _wait_for_host_exit())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


async def _wait_for_host_exit() -> None:
    """Returns when the host exits.

    The socket may not show that, since a child that the host forked can keep it open.
    """
    host = os.getppid()
    while os.getppid() == host:
        await asyncio.sleep(_HOST_CHECK_SECONDS)


class _Worker:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._edited_logits: SimpleQueue[list[bytes]] = SimpleQueue()  # only the engine's thread asks

    async def handle_messages(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                call, (method, *parts) = await read_message(reader)
                if method == b"logits":
                    self._edited_logits.put(parts)
                elif method != b"cancel":
                    self._calls[call] = asyncio.create_task(self._answer(call, method.decode(), *parts))
                    self._calls[call].add_done_callback(partial(self._calls.pop, call))
                elif call in self._calls:
                    self._calls[call].cancel()

    async def _answer(self, call: int, method: str, subject: bytes, *fields: bytes) -> None:
        if method == "load":
            replies = self._load(subject.decode(), Struct(fields))
        elif method == "embed":
            replies = self._embed([subject, *fields])
        elif method in ("chat", "chat_stream"):
            replies = self._chat(subject, streamed=method == "chat_stream")
        else:
            replies = self._complete(call, method, subject, Struct(fields))
        try:
            async with aclosing(replies):
                async for reply in replies:
                    self._send(call, *reply)
        except Exception as error:
            if not isinstance(error, TokenmillError):
                logger.exception("a call failed unexpectedly")
            self._send(call, "error", *_explain(method, error))

    async def _load(self, theirs: str, struct: Struct) -> Replies:
        ours = version("tokenmill")
        if theirs != ours:
            raise ModelLoadError(f"libvllm is {theirs}, and tokenmill is {ours}; take both from one install")
        params = self._params = model_params(struct)
        try:
            self._loaded = await asyncio.to_thread(load, params.path, params.options)
        except InvalidInputError as error:
            raise ModelLoadError(C_NAMES.explain(error)) from None
        yield ("done",)

    async def _complete(self, call: int, method: str, prompt: bytes, struct: Struct) -> Replies:
        with renaming(STRUCTURED_NAMES):
            prepared = [await run_in_worker(self._prepare, call, method, prompt, struct)]
        with AsyncSubmission(self._loaded.engine, prepared) as updates:
            if method == "stream":
                yield ("started",)
                async for update in updates:
                    text = "".join(event.text for event in update.events if isinstance(event, Text))
                    yield "done" if update.finish else "delta", text
                return
            [result] = gather(prepared, [update async for update in updates])
        [output] = result.outputs
        ids = array("i", output.token_ids).tobytes()
        yield "done", output.text, output.finish_reason or "", str(len(result.prompt_token_ids)), ids

    async def _embed(self, texts: list[bytes]) -> Replies:
        self._loaded.require_task("embed")
        pooling = self._loaded.pooling
        inputs = {f"texts[{index}]": text.decode(errors="replace") for index, text in enumerate(texts)}
        batch = await run_in_worker(partial(pooling.embeddings, inputs, pooling.truncation(), normalizes=True))
        with AsyncSubmission(self._loaded.engine, batch.prepared) as updates:
            vectors = batch.results([update async for update in updates])
        yield "done", str(batch.num_tokens), *(vector.tobytes() for vector in vectors)

    def _prepare(self, call: int, method: str, prompt: bytes, struct: Struct) -> Prepared:
        is_text = method != "tokens"
        return self._loaded.prepare_prompt(
            prompt.decode(errors="replace") if is_text else {"prompt_token_ids": array("i", prompt).tolist()},
            sampling_params(struct),
            streamed=method == "stream",
            logits_processor=partial(self._process_logits, call) if struct.count("logits_processor") else None,
        )

    def _process_logits(self, call: int, generated: Sequence[int], logits: "Floats") -> None:
        """Lets the host's logits processor edit the logits.

        It runs on the engine's thread, and blocks until the reply.
        """
        self._loop.call_soon_threadsafe(self._send, call, "logits", array("i", generated).tobytes(), logits.tobytes())
        edited, problem = self._edited_logits.get()
        if not edited:
            raise GenerationError(f"the logits processor failed: {problem.decode(errors='replace')}")
        logits[:] = memoryview(edited).cast("f")
        if not logits.max() > -float("inf"):
            raise GenerationError("the logits processor left a NaN, or no token to choose")
        logits.clip(max=_CERTAIN, out=logits)

    async def _chat(self, content: bytes, *, streamed: bool) -> Replies:
        if error := self._params.parser_error:
            raise error.with_traceback(None)
        async with aclosing(self._chat_handler.answer(content, streamed=streamed)) as replies:
            async for reply in replies:
                yield reply

    @cached_property
    def _chat_handler(self) -> "ChatHandler":
        from tokenmill.compat.vllm.chat import ChatHandler  # slow to import, and many hosts never chat

        return ChatHandler(self._loaded, self._params)

    def _send(self, call: int, *parts: str | bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode_message(call, *parts))


def _explain(method: str, error: Exception) -> tuple[str, str]:
    if not isinstance(error, TokenmillError):
        return _UNKNOWN, repr(error)
    if not isinstance(error, InvalidInputError):
        return _MODEL_LOAD if method == "load" else _RUNTIME, C_NAMES.explain(error)
    if method in ("chat", "chat_stream") or isinstance(error, WrongTaskError):
        return _INVALID_ARGUMENT, C_NAMES.options_in(str(error))
    return _INVALID_ARGUMENT if method == "load" else _RUNTIME, C_NAMES.explain(error)
