"""Stages give the very same numbers, and tensor ranks the same up to the order of their sums."""

import gc
import random
import statistics
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.adapters import save_adapter
from tests.support.drafts import ScriptedProposer, add_mtp_head, always_draft
from tests.support.families import FAMILIES, save_family
from tests.support.ranks import PROMPTS, SCORED, STAGES, TENSORS, differences, rows_of, scored
from tests.support.schedules import check_schedules
from tests.support.scripted import assert_settles, wait_until
from tests.support.vision import asking, noise, save_vision_model
from tokenmill import LLM, InvalidInputError, ModelLoadError, SamplingParams, StructuredOutputsParams
from tokenmill.api.submission import BlockingSubmission
from tokenmill.engine.parallel.shard import Shard

pytestmark = pytest.mark.usefixtures("threads_as_ranks")
GGUF = Path(__file__).parents[2] / "data/gguf"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_splits(tmp_path, family):
    # The last three of its five layers would read the first two's caches.
    changes = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 3, "num_kv_shared_layers": 1}
    save_family(tmp_path, family, **changes if family == "gemma4" else {})
    expected = scored(tmp_path)
    assert scored(tmp_path, **STAGES) == expected
    assert max(differences(scored(tmp_path, **TENSORS), expected)) < 2e-3


@pytest.mark.parametrize(("family", "tensors", "stages"), [("qwen3", 6, 1), ("gemma4", 2, 1), ("qwen3_next", 2, 5)])
def test_more_ranks(tmp_path, family, tensors, stages):
    """With keys that several ranks repeat, layers that share a cache, and stages that have no keys or no state."""
    rows = scored(save_family(tmp_path, family), tensor_parallel_size=tensors, pipeline_parallel_size=stages)
    assert max(differences(rows, scored(tmp_path))) < 2e-3


@pytest.mark.parametrize(("family", "weight_format"), [("llama", "int4"), ("opt_350m", "int4"), ("mixtral", "int8")])
def test_stages_round_their_weights_as_the_whole_model_does(tmp_path, family, weight_format):
    options = {"weight_format": weight_format, "kv_cache_dtype": "u8"}
    assert scored(save_family(tmp_path, family), **options, **STAGES) == scored(tmp_path, **options)


@pytest.mark.parametrize(("name", "most"), [("qwen3_5", 2e-3), ("qwen3_next", 2e-3), ("gpt_oss_mxfp4", 0.1)])
def test_a_gguf_file_splits(name, most):
    def run(**options):
        with LLM(GGUF / f"{name}.gguf", kv_cache_dtype="f32", **options) as llm:
            return rows_of(llm.generate({"prompt_token_ids": list(range(5, 40))}, replace(SCORED, max_tokens=1)))[:-1]

    assert statistics.median(differences(run(**TENSORS), run())) < most


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("gemma2", {"pipeline_parallel_size": 3}), ("qwen3_5", STAGES), ("qwen3", {"tensor_parallel_size": 3})],
)
def test_the_same_answer_under_any_schedule(tmp_path, family, sizes):
    depth = {"num_hidden_layers": 1, "num_key_value_heads": 3} if family == "qwen3" else {}
    check_schedules(save_family(tmp_path, family, **depth), random.Random(family), rooms=(1, 16), **sizes)


@pytest.mark.parametrize("speculation", [None, {"method": "ngram", "num_speculative_tokens": 2}])
def test_a_pipeline_has_a_step_in_flight_for_each_stage(tiny, speculation):
    with LLM(tiny, **STAGES, speculative_config=speculation) as llm:
        if speculation:
            ScriptedProposer(llm, lambda *_: [7, 7])
        backend, runner, steps = llm._model.engine.backend, llm._model.engine.core.runner, []
        forward = backend.forward
        backend.forward = lambda chunks: steps.append((len(chunks), len(runner.in_flight))) or forward(chunks)
        llm.generate(["Hello"] * 8, SamplingParams(max_tokens=20, ignore_eos=True))
        assert_settles(llm)
    assert steps[:38] == [(4, 0)] + [(4, 1)] * 37


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("phi3", {}),
        ("qwen3_5", {}),
        ("gpt2", {"target_modules": ["lm_head", "c_proj"]}),
        ("gpt2", {"target_modules": ["wte", "c_attn", "c_proj"], "use_dora": True, "bias": "lora_only"}),
        ("phi3", {"lora_bias": True, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_an_adapter_is_split_with_its_layers(tmp_path, family, config):
    model = save_family(tmp_path / "model", family)
    save_adapter(model, tmp_path / "a", **config)
    options = {"lora": ["a", None, "a"], "lora_modules": {"a": tmp_path / "a"}}
    expected = scored(model, **options)
    assert expected != scored(model)
    assert scored(model, **options, **STAGES) == expected
    assert max(differences(scored(model, **options, **TENSORS, **STAGES), expected)) < 2e-3


def test_ranks_let_go_of_an_adapter(tmp_path, tiny):
    save_adapter(tiny, tmp_path)
    with LLM(tiny, lora_modules={"a": tmp_path}, **STAGES) as llm:
        parts = [item for item in gc.get_objects() if type(item) is Shard and item._adapters]
        llm._model.adapters.clear()
        llm.generate("Hello", SamplingParams(max_tokens=1))
        wait_until(lambda: sum(not part._adapters for part in parts) == 2)


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
def test_speculation_changes_nothing(tmp_path, method):
    model, sizes = add_mtp_head(save_family(tmp_path, "qwen3_5")), TENSORS | STAGES
    config = {"method": method, "num_speculative_tokens": 3} | ({"model": model} if method == "draft_model" else {})
    prompts, params = [{"prompt_token_ids": [*range(3, 900)][::7] * 2}, *PROMPTS], replace(SCORED, max_tokens=40)
    with LLM(model, **sizes) as llm:
        expected = rows_of(llm.generate(prompts, params))
    with LLM(
        model, speculative_config=config | ({"prompt_lookup_min": 1} if method == "ngram" else {}), **sizes
    ) as llm:
        always_draft(llm)
        assert rows_of(llm.generate(prompts, params)) == expected
        assert llm._model.engine.stats().acceptance.drafted_tokens


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_images_reach_every_stage_that_reads_them(tmp_path, kind):
    def run(**options):
        with LLM(tmp_path, kv_cache_dtype="f32", max_num_batched_tokens=37, **options) as llm:
            return rows_of(llm.chat(asking("What is it?", noise(64, 64), noise(40, 20)), SCORED))

    save_vision_model(tmp_path, kind)
    assert run(**STAGES) == run()
    assert max(differences(run(**TENSORS), run())) < 2e-3


def test_beams_grammars_and_logits_processors_in_a_pipeline(tiny):
    def raise_a_token(tokens, logits):
        logits[100 + len(tokens)] += 1000

    def run(**options):
        shaped = StructuredOutputsParams(regex="The answer is [a-z]{1,9}, and then (yes|no) at last")
        params = [replace(SCORED, best_of=3, n=2), replace(SCORED, structured_outputs=shaped, max_tokens=40), SCORED]
        with LLM(tiny, max_num_batched_tokens=9, **options) as llm:
            steered = llm._model.prepare_prompt("Hello", SCORED, logits_processor=raise_a_token)
            with BlockingSubmission(llm._model.engine, [steered]) as deltas:
                results = llm.generate(PROMPTS, params)
                assert [delta.token_ids for delta in deltas] == [list(range(100, 106))]
            assert_settles(llm)
        return [result.outputs for result in results]

    assert run(**STAGES) == run()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"tensor_parallel_size": 3}, "tensor_parallel_size is 3, .* use one of 1, 2, 6$"),
        ("olmo2", {"tensor_parallel_size": 6}, "use one of 1, 2$"),
        ("deepseek_v3", {"tensor_parallel_size": 4}, "use one of 1, 2, 3, 6$"),
        ("llama", {"pipeline_parallel_size": 4}, "pipeline_parallel_size is 4, .* use 1 to 3$"),
        ("gemma4", STAGES, "use 1$"),
    ],
)
def test_a_size_that_does_not_fit_is_refused_with_those_that_do(tmp_path, family, options, message):
    with pytest.raises(InvalidInputError, match=message):
        LLM(save_family(tmp_path, family), **options)


def test_the_cache_size_is_each_ranks(tiny):
    def tokens(**options):
        with LLM(tiny, kv_cache_memory_bytes=2**22, **options) as llm:
            return llm._model.engine.stats().kv_tokens

    assert tokens(**TENSORS) == tokens(**STAGES) == pytest.approx(2 * tokens(), abs=16)
    with pytest.raises(ModelLoadError, match="is left beside the weights"):
        LLM(tiny, kv_cache_memory_bytes=2**49, **STAGES)
