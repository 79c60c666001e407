"""Provides the Python API: `LLM`, which blocks, and `AsyncLLM` for asyncio."""

from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Self, Unpack

from tokenmill.api.client import Client
from tokenmill.api.inputs import ChatOptions, Conversation, Lora, Params, Prepared, Prompt, Texts
from tokenmill.api.outputs import Delta, RequestOutput, deltas_of, gather
from tokenmill.api.pooling_outputs import EmbeddingRequestOutput, ScoringRequestOutput, gather_embeddings, gather_scores
from tokenmill.api.submission import AsyncSubmission, BlockingSubmission
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.sampling_params import SamplingParams
from tokenmill.workers import run_in_worker


class LLM(Client):
    """Runs a model. Calls from any number of threads are batched together."""

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, lora: Lora = None
    ) -> list[RequestOutput]:
        """Completes each prompt, which is text or `{"prompt_token_ids": [...]}`."""
        return self._complete(self._prepare_prompts(prompts, sampling_params, lora))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        lora: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of several, through the model's chat template."""
        return self._complete(self._prepare_chats(messages, sampling_params, lora, options))

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Delta, None, None]:
        """Yields the answer to one prompt or conversation as it grows. Closing the generator cancels it."""
        return self._stream(self._prepare_stream(prompt, sampling_params, lora, options))

    def embed(
        self,
        inputs: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds each input, which is text or `{"prompt_token_ids": [...]}`."""
        batch = self._prepare_embeddings(inputs, prompt_name, dimensions, truncate)
        with BlockingSubmission(self._model.engine, batch.prepared) as updates:
            return gather_embeddings(batch, updates)

    def score(self, query: Texts, documents: Texts, *, truncate: bool = False) -> list[ScoringRequestOutput]:
        """Scores each document against the query, or against its own from a list of queries."""
        batch = self._prepare_scores(query, documents, truncate)
        with BlockingSubmission(self._model.engine, batch.prepared) as updates:
            return gather_scores(batch, updates)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(self, prepared: Sequence[Prepared]) -> list[RequestOutput]:
        with BlockingSubmission(self._model.engine, prepared) as updates:
            return gather(prepared, updates)

    def _stream(self, prepared: Sequence[Prepared]) -> Generator[Delta, None, None]:
        with BlockingSubmission(self._model.engine, prepared) as updates:
            for update in updates:
                yield from deltas_of(update)


class AsyncLLM(Client):
    """Offers the calls of `LLM` without blocking the event loop. Cancelling a task cancels its requests."""

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, lora: Lora = None
    ) -> list[RequestOutput]:
        return await self._complete(await run_in_worker(self._prepare_prompts, prompts, sampling_params, lora))

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        lora: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        downloads = await self._download_images(messages)
        prepared = await run_in_worker(self._prepare_chats, messages, sampling_params, lora, options, downloads)
        return await self._complete(prepared)

    async def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Delta, None]:
        downloads = await self._download_images(prompt)
        prepared = await run_in_worker(self._prepare_stream, prompt, sampling_params, lora, options, downloads)
        with AsyncSubmission(self._model.engine, prepared) as updates:
            async for update in updates:
                for delta in deltas_of(update):
                    yield delta

    async def embed(
        self,
        inputs: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> list[EmbeddingRequestOutput]:
        batch = await run_in_worker(self._prepare_embeddings, inputs, prompt_name, dimensions, truncate)
        return await run_in_worker(gather_embeddings, batch, await self._await_updates(batch.prepared))

    async def score(self, query: Texts, documents: Texts, *, truncate: bool = False) -> list[ScoringRequestOutput]:
        batch = await run_in_worker(self._prepare_scores, query, documents, truncate)
        return await run_in_worker(gather_scores, batch, await self._await_updates(batch.prepared))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        import asyncio  # slow to import, and `import tokenmill` would pay for it

        await asyncio.to_thread(self.close)

    async def _complete(self, prepared: Sequence[Prepared]) -> list[RequestOutput]:
        return gather(prepared, await self._await_updates(prepared))

    async def _await_updates(self, prepared: Sequence[Prepared]) -> list[ChoiceUpdate]:
        with AsyncSubmission(self._model.engine, prepared) as updates:
            return [update async for update in updates]
