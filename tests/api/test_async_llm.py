import asyncio
import threading

import pytest

from tests.support.scripted import assert_settles
from tokenmill import LLM, AsyncLLM, InvalidInputError, SamplingParams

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
