"""The API for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Self, Unpack

from tokenmill.api.calls import ChatOptions, Client, Conversation, Lora, Params, Prepared, Prompt, gather
from tokenmill.api.submission import AsyncSubmission
from tokenmill.engine.outputs import Delta, RequestOutput
from tokenmill.sampling_params import SamplingParams


class AsyncLLM(Client):
    """`LLM` with calls that do not block the event loop. Cancelling a task cancels its requests."""

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, lora: Lora = None
    ) -> list[RequestOutput]:
        return await self._complete(await asyncio.to_thread(self._prepare_prompts, prompts, sampling_params, lora))

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        lora: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        prepared = await asyncio.to_thread(self._prepare_chats, messages, sampling_params, lora, options)
        return await self._complete(prepared)

    async def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Delta, None]:
        prepared = await asyncio.to_thread(self._prepare_stream, prompt, sampling_params, lora, options)
        async with aclosing(self._run(prepared)) as deltas:
            async for delta in deltas:
                yield delta

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _complete(self, prepared: Sequence[Prepared]) -> list[RequestOutput]:
        return gather(prepared, [delta async for delta in self._run(prepared)])

    async def _run(self, prepared: Sequence[Prepared]) -> AsyncGenerator[Delta, None]:
        with AsyncSubmission(self._model.engine, prepared) as submission:
            async for delta in submission:
                yield delta
