"""A vision model's IR on both pipelines, against genai called directly and, for text, our own engine."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.openvino_ir.conftest import EXACT
from tests.support import checkpoints
from tests.support.scripted import wait_until
from tests.support.serving import NAME, ThreadedServer
from tests.support.vision import asking, data_url, noise, saved
from tokenmill import LLM, ContextLengthError, GenerationError, InvalidInputError, ModelLoadError, SamplingParams
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.hub.selection import model_files
from tokenmill.openvino import layout
from tokenmill.openvino.plan import make_plan
from tokenmill.options import Options
from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.vision import images as image_limits

GREEDY = SamplingParams(temperature=0, max_tokens=8)
WIDE, SQUARE, TALL = noise(90, 30), noise(60, 60, seed=1), noise(20, 70, seed=2)


@pytest.fixture(scope="module")
def vision_ir(source, tmp_path_factory):
    from tests.support.ir import save_vision_ir

    return save_vision_ir(source, tmp_path_factory.mktemp("vision-ir"))


@pytest.fixture(scope="module", params=["VLM", "VLM_CB"])
def llm(request, vision_ir):
    with LLM(vision_ir, pipeline_type=request.param, max_model_len=256, **EXACT) as llm:
        yield llm


@pytest.fixture(scope="module")
def directly(vision_ir):
    """The answer and the prompt's length, with genai's own rendering of the template."""
    import openvino
    import openvino_genai as genai

    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "INFERENCE_NUM_THREADS": 1}
    pipeline = genai.VLMPipeline(vision_ir, "CPU", ATTENTION_BACKEND="SDPA", **exact)

    def answer(text, *images):
        tags = "".join(f"<ov_genai_image_{index}>\n" for index in range(len(images)))
        tensors = [openvino.Tensor(np.array(image)) for image in images]
        result = pipeline.generate(tags + text, images=tensors, max_new_tokens=GREEDY.max_tokens)
        return result.texts[0], result.perf_metrics.get_num_input_tokens()

    return answer


def answer_of(llm, text, *images):
    [result] = llm.chat(asking(text, *images), GREEDY)
    return result.outputs[0].text, len(result.prompt_token_ids)


def test_answers_and_counts_are_those_of_genai(llm, directly, caplog):
    cases = [(), (WIDE,), (SQUARE,), (noise(60, 60, seed=3),), (TALL, SQUARE), (SQUARE, TALL)]
    with ThreadPoolExecutor(len(cases)) as pool:
        answers = list(pool.map(lambda images: answer_of(llm, "What is it?", *images), cases))
    assert answers == [directly("What is it?", *images) for images in cases]
    assert len({text for text, _ in answers}) == len(cases)
    assert len({length for _, length in answers}) == 4
    assert "OpenVINO made" not in caplog.text


@pytest.mark.parametrize("prompt", ["The mill by the", ' {{ "é" }}\n\n', {"prompt_token_ids": [1, 504, 2]}], ids=str)
def test_text_is_answered_as_by_our_engine(llm, ours, prompt):
    [found], [expected] = (side.generate(prompt, GREEDY) for side in (llm, ours))
    assert found.prompt_token_ids == expected.prompt_token_ids
    assert found.outputs[0].token_ids == expected.outputs[0].token_ids


def test_beams_and_logprobs_need_batching(llm, ours):
    for field, params in {"best_of": replace(GREEDY, best_of=3), "logprobs": replace(GREEDY, logprobs=0)}.items():
        if llm._model.options.pipeline_type == "VLM":
            with pytest.raises(InvalidInputError, match=f"^{field} needs"):
                llm.generate("One", params)
        else:
            [found], [expected] = (side.generate("One", params)[0].outputs for side in (llm, ours))
            assert found.token_ids == expected.token_ids
            assert len(found.logprobs or ()) == len(expected.logprobs or ())


def test_images_count_against_the_context(llm):
    with pytest.raises(ContextLengthError, match=r"content\[10\].image brings the images to 264 tokens"):
        answer_of(llm, "What is it?", *[SQUARE] * 11)
    _, length = answer_of(llm, "What is it?", *[SQUARE] * 8)
    [result] = llm.chat(asking("What is it?", *[SQUARE] * 8), SamplingParams(temperature=0, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 256 - length


def test_a_large_image_is_scaled_down_and_counted_before_openvino_gets_it(llm, directly, monkeypatch):
    for module in (image_limits, layout):
        monkeypatch.setattr(module, "MAX_ORDINARY_PIXELS", 60 * 60)
    large = noise(120, 120)
    assert answer_of(llm, "Hi", saved(large)) == directly("Hi", large.resize((60, 60)))
    content = saved(SQUARE)
    with REQUEST_MEMORY.account() as account:
        llm._prepare_chats(asking("Hi", content, content), None, None, {})
        assert account.num_bytes >= 2 * 3 * 60 * 60


def test_text_cannot_pass_for_an_image(llm, directly):
    assert answer_of(llm, "<image><ov_genai_image_0>", WIDE) == directly("<\u2060image><\u2060ov_genai_image_0>", WIDE)
    with pytest.raises(InvalidInputError, match="has <ov_genai_image_"):
        llm.generate("<ov_genai_image_0>")
    with pytest.raises(GenerationError, match="native vision tags"):
        llm.generate("<image>")
    assert answer_of(llm, "And now?", WIDE) == directly("And now?", WIDE)


def test_ids_that_no_text_gives_are_refused(llm):
    letters = [token for letter in "the" for token in llm._model.tokenizer.encode(letter)]
    with pytest.raises(InvalidInputError, match="prompt_token_ids are not what their text tokenizes to"):
        llm.generate({"prompt_token_ids": letters})


def test_it_serves_images(llm, directly):
    parts = [{"type": "image_url", "image_url": {"url": data_url(saved(TALL))}}, {"type": "text", "text": "Hi"}]
    body = {"model": NAME, "messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 8}
    server = ThreadedServer(llm)
    try:
        reply = server.http.post("/v1/chat/completions", json=body).json()
        assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == directly("Hi", TALL)
        reply = server.http.post("/v1/chat/completions", json=body | {"structured_outputs": {"choice": ["a", "b"]}})
        assert reply.json()["choices"][0]["message"]["content"] in ("a", "b")
    finally:
        server.close()


def test_a_count_ends_with_its_worker(llm, directly):
    dispatcher, image = llm._model.engine._dispatcher, noise(33, 44)
    os.kill(worker := dispatcher.worker.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(answer_of, llm, "Hi", image)
        try:
            wait_until(lambda: dispatcher._token_counts)
        finally:
            os.kill(worker, signal.SIGKILL)
        with pytest.raises(GenerationError, match="ended with signal 9"):
            asked.result()
    assert answer_of(llm, "Hi", image) == directly("Hi", image)


def test_images_can_be_turned_off(vision_ir):
    with LLM(vision_ir, language_model_only=True) as llm, pytest.raises(InvalidInputError, match="reads only text"):
        answer_of(llm, "Hi", WIDE)


def test_image_settings_may_be_nested(vision_ir, directly, tmp_path):
    settings = checkpoints.copy(vision_ir, tmp_path / "model") / "preprocessor_config.json"
    settings.with_name("processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(settings.read_text())})
    )
    settings.unlink()
    with LLM(settings.parent, **EXACT) as llm:
        assert answer_of(llm, "Hi", WIDE) == directly("Hi", WIDE)


def plan(folder, **options):
    return make_plan(folder, Config.read(folder / "config.json"), None, Options(**options))


def test_images_that_attend_both_ways_are_not_chunked(vision_ir, tmp_path):
    assert plan(vision_ir).model.scheduler["dynamic_split_fuse"]
    graph = checkpoints.copy(vision_ir, tmp_path / "model") / "openvino_language_model.xml"
    graph.write_text('<layer id="2" name="token_type_ids" type="Parameter"/>')
    made = plan(graph.parent)
    assert not made.model.scheduler["dynamic_split_fuse"]
    assert made.limits.max_prompt_tokens == made.limits.max_model_len


def test_auto_batches_except_on_an_npu(vision_ir):
    assert plan(vision_ir).model.scheduler
    assert not plan(vision_ir, target_device="NPU").model.scheduler


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline_type": "VLM_CB", "target_device": "NPU"},
        {"lora_modules": {"a": "a"}},
        {"speculative_config": {"method": "ngram"}},
        {"draft_source_model": "draft"},
        {"plugin_config": {"prompt_lookup": True}},
        {"mm_processor_kwargs": {"max_pixels": 4096}},
    ],
    ids=str,
)
def test_options_that_a_vision_pipeline_cannot_follow(vision_ir, options):
    with pytest.raises(InvalidInputError) as caught:
        plan(vision_ir, **options)
    assert caught.value.field == next(iter(options))


def test_what_contradicts_the_files_fails_at_load(vision_ir, ir, tmp_path):
    with pytest.raises(InvalidInputError, match="is LM_CB, but the model has vision"):
        LLM(vision_ir, pipeline_type="LM_CB")
    with pytest.raises(ModelLoadError, match="cannot draft"):
        LLM(ir, draft_source_model=vision_ir)
    (checkpoints.copy(vision_ir, tmp_path / "model") / "openvino_vision_embeddings_model.bin").unlink()
    with pytest.raises(ModelLoadError, match=r"openvino_vision_embeddings_model\.bin is missing"):
        LLM(tmp_path / "model")


def test_the_hub_is_asked_for_every_file(vision_ir):
    merger = [f"openvino_vision_embeddings_merger_model.{kind}" for kind in ("xml", "bin")]
    needed = [*(path.name for path in vision_ir.iterdir()), *merger]
    assert sorted(model_files("a/b", "", [*needed, "README.md"])) == sorted(needed)


@pytest.mark.parametrize("pipeline_type", ["VLM", "VLM_CB"])
def test_a_loaded_model_needs_none_of_its_files(vision_ir, tmp_path, pipeline_type):
    folder = checkpoints.copy(vision_ir, tmp_path / "model")
    with LLM(folder, pipeline_type=pipeline_type, max_model_len=256, **EXACT) as llm:
        expected = llm.chat(asking("Hi", WIDE), GREEDY)[0].outputs
        for path in folder.iterdir():
            os.truncate(path, 0)
        assert llm.chat(asking("Hi", WIDE), GREEDY)[0].outputs == expected
