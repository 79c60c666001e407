"""Speculation never changes an answer, whatever is drafted."""

import random
from collections import Counter

import pytest

from tests.support.checkpoints import SMOL, copy, edit_json
from tests.support.drafts import ScriptedProposer, add_mtp_head, always_draft, record_drafts, steady_clock
from tests.support.families import save_family
from tests.support.schedules import check_schedules
from tests.support.scripted import assert_settles
from tokenmill import LLM, InvalidInputError, ModelLoadError, SamplingParams
from tokenmill.engine.cache import capacity
from tokenmill.options import Options

K = 4
NGRAM = {"method": "ngram", "num_speculative_tokens": K, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def draft_model(path, **keys):
    return {"method": "draft_model", "model": path, "num_speculative_tokens": K} | keys


@pytest.mark.parametrize("family", ["gemma4", "deepseek_v3", "qwen3_5", "qwen4_moe", "granite4"])
def test_every_accepted_length_whatever_the_schedule(tmp_path, family):
    rng, lengths = random.Random(family), Counter()

    def prepare(llm, requests, expected):
        def guess(choice, length):
            asked = (choice.request.prompt_token_ids, choice.request.params)
            outputs = next(
                (outputs[0] for outputs, (*request, _) in zip(expected, requests, strict=True) if (*request,) == asked)
            )
            draft = outputs[choice.index].token_ids[len(choice.tokens) - choice.prompt_length :][:length]
            right = rng.randint(0, length)
            return draft[:right] + [(token + 1) % 1000 for token in draft[right : right + 1]] + draft[right + 1 :]

        ScriptedProposer(llm, guess).record = lambda _, drafted, accepted: lengths.update([(drafted, accepted)])

    check_schedules(save_family(tmp_path, family), random.Random(family), NGRAM, prepare)
    assert {accepted for drafted, accepted in lengths if drafted == K} == set(range(K + 1))


@pytest.mark.parametrize(("family", "paced"), [("llama", False), ("qwen3_next", False), ("gemma2", True)])
def test_prompt_lookup_whatever_the_schedule(tmp_path, family, paced):
    prepare = steady_clock if paced else always_draft
    acceptance = check_schedules(save_family(tmp_path, family), random.Random(1), NGRAM, prepare)
    assert paced or acceptance.drafted_tokens > acceptance.accepted_tokens


@pytest.mark.parametrize(("family", "drafter"), [("llama", "qwen3_5"), ("qwen3_5", "gemma2"), ("mistral", "gpt2")])
def test_another_family_drafts_whatever_the_schedule(tmp_path, family, drafter):
    model, draft = save_family(tmp_path / "model", family), save_family(tmp_path / "draft", drafter, vocab_size=1001)
    assert check_schedules(model, random.Random(family), draft_model(draft), always_draft).drafted_tokens > 1000


@pytest.mark.parametrize("family", ["gemma2", "qwen4_moe"])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, family):
    """Which shows that the draft has the same noise, penalties and context, through every rollback and preemption."""
    config = draft_model(save_family(tmp_path, family), weight_format="stored")
    acceptance = check_schedules(tmp_path, random.Random(family), config, always_draft)
    assert acceptance.accepted_tokens == acceptance.drafted_tokens > 500


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4_moe"])
def test_the_mtp_head_whatever_the_schedule(tmp_path, family):
    add_mtp_head(save_family(tmp_path, family))
    config = {"method": "mtp", "num_speculative_tokens": 3}
    acceptance = check_schedules(tmp_path, random.Random(family), config, always_draft, weight_format="int4")
    assert acceptance.drafted_tokens > 1000


@pytest.mark.parametrize("config", [NGRAM, draft_model(SMOL, weight_format="int4")], ids=["ngram", "draft"])
def test_with_grammars_stops_and_limits_on_real_weights(smol, config):
    pattern = {"regex": "(tick|tock): [0-9]{3} lighthouses( tick tock){1,4} and [a-z ]{1,30}"}
    every = [SamplingParams(temperature=0, max_tokens=30, stop=["tock tick"], logprobs=2)]
    every += [SamplingParams(temperature=0, max_tokens=limit) for limit in (1, 2, 7)]
    every += [SamplingParams(seed=1, max_tokens=30, min_tokens=9, stop=["tock"], repetition_penalty=1.1)]
    every += [SamplingParams(seed=2, n=2, structured_outputs=pattern, logprobs=count) for count in (None, 1)]
    prompts = ["tick tock " * 12] * len(every)
    with LLM(SMOL, speculative_config=config) as llm:
        always_draft(llm)
        assert [result.outputs for result in llm.generate(prompts, every)] == [
            result.outputs for result in smol.generate(prompts, every)
        ]
        assert llm._model.engine.stats().acceptance.accepted_tokens > 10
        assert_settles(llm)


def test_one_sampling_call_verifies_a_whole_draft(scripted):
    llm, backend = scripted([100, 101, 102, 103, 2], speculative_config=NGRAM)
    ScriptedProposer(llm, lambda sequence, _: [101, 102, 999, 2] if len(sequence.tokens) == 2 else [])
    calls, sample = [], backend.sample
    backend.sample = lambda requests: calls.append([request.position for request in requests]) or sample(requests)
    [result] = llm.generate({"prompt_token_ids": [5]}, SamplingParams(max_tokens=9))
    assert result.outputs[0].token_ids == [100, 101, 102, 103, 2]
    assert calls == [[1], [2, 3, 4, 5, 6], [5]]


def test_a_stop_inside_an_accepted_run(scripted, tokenizer):
    first, a, b, c = tokenizer.encode("x a b c")
    llm, backend = scripted([first, a, 2, b, c], speculative_config=NGRAM)
    ScriptedProposer(llm, lambda *_: [a, 2, b, c])
    deltas = list(llm.stream({"prompt_token_ids": [5]}, SamplingParams(max_tokens=6, logprobs=0)))
    assert backend.steps == [[1], [5]]
    assert [(delta.text, delta.token_ids, delta.finish_reason) for delta in deltas] == [
        ("x", [first], None),
        (" a", [a], None),
        ("", [2], "stop"),
    ]
    assert [len(delta.logprobs) for delta in deltas] == [1, 1, 1]
    assert_settles(llm)


@pytest.mark.parametrize(
    ("prompt", "fields", "draft"),
    [
        ([7, 8, 9, 20, 21, 22, 23, 24, 9, 30, 31, 7, 8], {}, [20, 21, 22, 23]),
        ([7, 8, 9, 20, 21, 22, 23, 24, 9, 30, 31, 7, 8], {"max_ngram_size": 1}, [30, 31, 7, 8]),
        ([7, 8, 9, 20, 21, 22, 23, 24, 9, 30, 31, 7, 8], {"num_assistant_tokens": 2}, [20, 21]),
        ([7, 8, 9, 20, 21, 22, 23, 24, 9, 30, 31, 7, 8], {"num_assistant_tokens": 99}, [20, 21, 22, 23]),
        ([7, 8, 9, 20, 7, 8], {"num_assistant_tokens": 0}, None),
        ([5, 9, 5], {}, [5, 9, 5, 9]),
        ([5, 6], {}, None),
    ],
)
def test_what_prompt_lookup_drafts(scripted, prompt, fields, draft):
    llm, _ = scripted([9, 2], speculative_config=NGRAM)
    drafts = record_drafts(llm)
    llm.generate({"prompt_token_ids": prompt}, SamplingParams(**fields))
    assert [proposed for _, proposed in drafts] == ([draft] if draft else [])


def test_a_draft_ends_at_a_token_that_it_doubts(tiny):
    with LLM(tiny, draft_source_model=tiny) as llm:
        drafts = record_drafts(llm)
        for threshold, length in ((1e-9, 5), (0.999, 1)):
            llm.generate("Hi", SamplingParams(seed=1, max_tokens=20, assistant_confidence_threshold=threshold))
            assert max(len(draft) for _, draft in drafts) == length
            drafts.clear()


def test_a_draft_with_a_shorter_context_stops_drafting(tmp_path):
    model, draft = save_family(tmp_path / "model", "llama"), save_family(tmp_path / "draft", "gpt2", n_positions=32)
    with LLM(model, draft_source_model=draft) as llm:
        drafts = record_drafts(llm)
        [result] = llm.generate({"prompt_token_ids": [5] * 20}, SamplingParams(max_tokens=40, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 40
    assert max(len(tokens + draft) for tokens, draft in drafts) == 33


def test_another_vocabulary_is_refused(tiny, tmp_path):
    other = copy(tiny, tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace("<|im_start|>", "<|start|>"))
    with pytest.raises(ModelLoadError, match=r"another vocabulary.*token 1 is '<\|start\|>' and not '<\|im_start\|>'"):
        LLM(tiny, draft_source_model=other.parent)


def test_a_model_without_a_head_is_refused(tiny, tmp_path):
    with pytest.raises(ModelLoadError, match=r"mtp needs a family that has an MTP head"):
        LLM(tiny, speculative_config={"method": "mtp"})
    with pytest.raises(ModelLoadError, match=r"mtp\.fc\.weight"):
        LLM(save_family(tmp_path, "qwen3_5"), speculative_config={"method": "mtp"})
    edit_json(add_mtp_head(tmp_path) / "config.json", mtp_num_hidden_layers=2)
    with pytest.raises(ModelLoadError, match="mtp_num_hidden_layers"):
        LLM(tmp_path, speculative_config={"method": "mtp"})


def test_the_budget_counts_a_state_for_each_drafted_token():
    footprint = capacity.Footprint(2**30, 0, 0, 1, 1, 1024, 16, state_bytes=2**24)
    assert capacity.plan_capacity(Options(max_num_seqs=8, speculative_config=NGRAM), footprint, 99, 99).num_slots > 40
    capacity.plan_capacity(Options(max_num_seqs=16), footprint, 99, 99)
    with pytest.raises(ModelLoadError, match=r"16 sequences, in 80 slots.* 1\.3 GiB.*`max_num_seqs`"):
        capacity.plan_capacity(Options(max_num_seqs=16, speculative_config=NGRAM), footprint, 99, 99)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle3", "model": "x"}, "method must be one of ngram, draft_model, mtp, not 'eagle3'"),
        ({"num_speculative_tokens": 2}, "method must be"),
        (NGRAM | {"num_speculative_tokens": 0}, "num_speculative_tokens must be"),
        (NGRAM | {"prompt_lookup_min": 4}, "prompt_lookup_min must be an integer from 1 to 3"),
        (NGRAM | {"enforce_eager": True}, "enforce_eager is not supported"),
        (NGRAM | {"model": "x"}, "model is not supported with ngram"),
        (NGRAM | {"rejection_sample_method": "synthetic"}, "rejection_sample_method must be"),
        (draft_model(None), "model must be"),
        (draft_model("x", weight_format="fp8"), "weight_format must be"),
        ("ngram", "must be a dict"),
    ],
)
def test_a_wrong_config_is_refused_by_name(config, message):
    with pytest.raises(InvalidInputError, match=message):
        Options(speculative_config=config)


@pytest.mark.parametrize(("given", "sizes"), [({}, (5, 5)), ({"min": 2}, (2, 2)), ({"max": 7}, (7, 7))])
def test_one_lookup_size_sets_both(given, sizes):
    keys = {f"prompt_lookup_{end}": size for end, size in given.items()}
    config = Options(speculative_config={"method": "ngram", "num_speculative_tokens": 1} | keys).speculation
    assert (config.lookup_min, config.lookup_max) == sizes


@pytest.mark.parametrize("field", ["num_assistant_tokens", "assistant_confidence_threshold", "max_ngram_size"])
def test_a_drafting_field_needs_its_method(scripted, field):
    llm, _ = scripted([2])
    with pytest.raises(InvalidInputError, match=f"{field} needs `speculative_config`"):
        llm.generate("Hi", SamplingParams(**{field: 1}))
