import asyncio
import threading
from contextlib import ExitStack
from unittest import mock

import pytest

from tests.support.scripted import assert_settles, wait_until
from tokenmill import LLM, AsyncLLM, InvalidInputError, SamplingParams
from tokenmill.api.submission import AsyncSubmission

PARAMS = SamplingParams(seed=3, max_tokens=6, logprobs=1)
HI = [{"role": "user", "content": "Hi"}]


def test_it_answers_as_the_blocking_api_does(tiny):
    async def ask():
        async with AsyncLLM(tiny) as llm:
            [completed], [answered] = await asyncio.gather(llm.generate("Hi", PARAMS), llm.chat(HI, PARAMS))
            with pytest.raises(InvalidInputError):
                await llm.generate("")
            return (
                completed.outputs,
                answered.outputs,
                "".join([d.text async for d in llm.stream(HI, PARAMS)]),
            )

    with LLM(tiny) as llm:
        answer = llm.chat(HI, PARAMS)[0].outputs
        assert asyncio.run(ask()) == (llm.generate("Hi", PARAMS)[0].outputs, answer, answer[0].text)


def test_cancelling_a_task_cancels_its_prefill(scripted):
    llm, backend = scripted([100], kind=AsyncLLM, max_num_batched_tokens=10)
    started, resume = threading.Event(), threading.Event()
    backend.before_step = lambda number: (started.set(), resume.wait(60))

    async def cancel():
        task = asyncio.create_task(llm.generate({"prompt_token_ids": [5] * 100}))
        await asyncio.to_thread(started.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    resume.set()
    assert_settles(llm)
    assert backend.steps == [[10]]


def test_updates_that_come_together_wake_the_event_loop_once(scripted):
    llm, backend = scripted([100])
    params = SamplingParams(n=4, max_tokens=10)

    async def read():
        loop, engine = asyncio.get_running_loop(), llm._model.engine
        prompts = [llm._model.prepare_prompt("Hi", params, streamed=True) for _ in range(3)]
        with (
            mock.patch.object(loop, "call_soon_threadsafe", wraps=loop.call_soon_threadsafe) as wake,
            ExitStack() as stack,
        ):
            streams = [stack.enter_context(AsyncSubmission(engine, [prompt])) for prompt in prompts]
            wait_until(lambda: sum(map(len, backend.steps)) >= 120)
            assert_settles(llm)  # the loop has not run meanwhile
            return [len([update async for update in stream]) for stream in streams], wake.call_count

    assert asyncio.run(read()) == ([40, 40, 40], 1)
