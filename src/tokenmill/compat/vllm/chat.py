"""Answers chat calls with the server's own handler, without HTTP around it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from starlette.requests import Request

from tokenmill.api.loaded_model import LoadedModel
from tokenmill.compat.vllm.params import ModelParams
from tokenmill.errors import GenerationError, InvalidInputError
from tokenmill.server.errors import HttpError
from tokenmill.server.json_encoding import Encoded, encode_json
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.openai.chat import create_chat_completion
from tokenmill.server.openai.fields import ChatFields
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call, Service
from tokenmill.server.settings import Settings
from tokenmill.workers import run_in_worker


class ChatHandler:
    def __init__(self, loaded: LoadedModel, params: ModelParams) -> None:
        model = ServedModel(loaded, [Path(params.path).absolute().name])
        self._service = Service(ModelManager.of(model), Settings(enable_priority=params.has_priorities))

    async def answer(self, content: bytes, *, streamed: bool) -> AsyncGenerator[tuple[str, bytes], None]:
        try:
            fields = await run_in_worker(ChatFields.parse, content)
            fields = fields.model_copy(update={"model": None, "stream": streamed})
            with Call(self._service, Request({"type": "http"})) as call:
                answer = await create_chat_completion(call, fields)
                if isinstance(answer, Encoded):
                    yield "done", b"".join(answer)
                    return
                async with aclosing(answer.source) as chunks:
                    async for chunk in chunks:
                        yield "delta", b"".join(chunk) if isinstance(chunk, Encoded) else encode_json(chunk)
            yield "done", b""
        except HttpError as error:
            if error.status == 400:
                raise InvalidInputError("request_json", f"is refused: {error.message}") from None
            raise GenerationError(error.message) from None
