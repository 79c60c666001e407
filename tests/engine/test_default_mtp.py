"""The MTP head that runs because the checkpoint has one."""

import logging
import random
import shutil

import numpy as np
import pytest

from tests.support.checkpoints import edit_json
from tests.support.drafts import (
    add_deepseek_mtp_head,
    add_mtp_head,
    always_draft,
    record_drafts,
    speculator_of,
    steady_clock,
)
from tests.support.families import save_family
from tests.support.record_gguf import MTP_CASES, RECORDED_MTP, save_mtp_case
from tests.support.schedules import check_schedules
from tokenmill import LLM, SamplingParams
from tokenmill.checkpoint.shards import choose_mtp_file
from tokenmill.engine.cache.capacity import Footprint, leave_room, plan_capacity
from tokenmill.engine.speculation import loading, mtp
from tokenmill.options import Options

PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 40), k=30)}
PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)


@pytest.fixture
def model(tmp_path):
    return add_mtp_head(save_family(tmp_path, "qwen3_5"))


def has_head(llm):
    return isinstance(speculator_of(llm).proposers[-1], mtp.MtpProposer)


def head_passes(llm):
    """The length of each chunk that the head computes."""
    head, lengths = speculator_of(llm).proposers[-1]._backend, []
    forward = head.forward
    head.forward = lambda chunks, rows: lengths.extend(len(chunk.tokens) for chunk in chunks) or forward(chunks, rows)
    return lengths


def drafts_of(path):
    with LLM(path, kv_cache_dtype="f32", kv_cache_tokens=1024) as llm:
        assert has_head(llm)
        drafts = record_drafts(llm)
        llm.generate(PROMPT, PARAMS)
    assert len({tuple(draft) for _, draft in drafts}) > 10
    return drafts


@pytest.mark.parametrize(
    ("family", "pace"), [("qwen3_5", None), ("qwen3_5", always_draft), ("deepseek_v3", always_draft)]
)
def test_whatever_the_schedule(tmp_path, monkeypatch, family, pace):
    monkeypatch.setattr(loading, "_HEAD_PROMPT_TOKENS", 100)
    (add_mtp_head if family == "qwen3_5" else add_deepseek_mtp_head)(save_family(tmp_path, family))

    def prepare(llm, *_):
        assert has_head(llm)
        return pace and pace(llm)

    check_schedules(tmp_path, random.Random(family), None, prepare)


@pytest.mark.parametrize("name", MTP_CASES)
def test_a_head_from_the_converter_drafts_what_its_safetensors_do(tmp_path, name):
    expected = drafts_of(save_mtp_case(tmp_path / "source", name))
    assert drafts_of(RECORDED_MTP / f"{name}-whole.gguf") == expected
    assert drafts_of(RECORDED_MTP / f"{name}-body.gguf") == expected


@pytest.mark.parametrize(
    ("body", "head"), [("m.gguf", "MTP/mtp-m.gguf"), ("F16/m-F16-00001-of-00001.gguf", "mtp-m.gguf")]
)
def test_a_side_file_is_found_where_publishers_put_it(tmp_path, body, head):
    for source, name in (("qwen3_5-body.gguf", body), ("mtp-qwen3_5-body.gguf", head)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(RECORDED_MTP / source, tmp_path / name)
    with LLM(tmp_path / body) as llm:
        assert has_head(llm)


def test_the_side_file_with_the_nearest_name_and_type_is_chosen():
    names = [f"mtp-{name}.gguf" for name in ("a-1B-BF16", "a-1B-Q4_0", "a-1B-Q8_0", "a-2B-Q4_K_M")] + ["mtp-a-1B.txt"]
    chosen = [choose_mtp_file(f"a-1B-{kind}.gguf", names) for kind in ("Q4_0", "UD-IQ2_M")]
    assert chosen == ["mtp-a-1B-Q4_0.gguf", "mtp-a-1B-Q8_0.gguf"]
    assert choose_mtp_file("a.gguf", ["a.gguf", "b-mtp-c.gguf"]) is None


@pytest.mark.parametrize("side", ["mtp-qwen3_5_moe-body.gguf", None], ids=["another model's", "damaged"])
def test_a_model_runs_without_a_side_file_that_is_of_no_use(tmp_path, side):
    shutil.copy(RECORDED_MTP / "qwen3_5-body.gguf", tmp_path / "m.gguf")
    (tmp_path / "mtp-m.gguf").write_bytes((RECORDED_MTP / side).read_bytes() if side else b"GGUF")
    with LLM(tmp_path / "m.gguf") as llm:
        assert not has_head(llm)
        assert len(llm.generate(PROMPT, PARAMS)[0].outputs[0].token_ids) == 30


def test_a_model_runs_without_a_head_that_is_not_supported(model, caplog):
    edit_json(model / "config.json", mtp_num_hidden_layers=2)
    with caplog.at_level(logging.INFO, "tokenmill"), LLM(model) as llm:
        assert not has_head(llm)
    assert "the MTP head is not used" in caplog.text


def test_a_head_that_is_always_wrong_comes_to_rest(model):
    with LLM(model) as llm:
        steady_clock(llm, row_cost=0.3)
        lengths = head_passes(llm)
        llm.generate(PROMPT, SamplingParams(max_tokens=400, ignore_eos=True, temperature=0))
    assert 30 < sum(lengths) < 300


def test_the_head_reads_only_the_end_of_a_long_prompt_and_nothing_of_a_large_batch(model, monkeypatch):
    monkeypatch.setattr(loading, "_HEAD_PROMPT_TOKENS", 50)
    with LLM(model, max_num_batched_tokens=40) as llm:
        lengths = head_passes(llm)
        llm.generate({"prompt_token_ids": [5] * 400}, SamplingParams(max_tokens=1))
        assert sum(lengths) == 40
        lengths.clear()
        llm.generate([{"prompt_token_ids": [token]} for token in range(5, 40)], PARAMS)
        assert not lengths


def test_the_head_drafts_from_the_first_ids_until_the_answer_needs_more(model, monkeypatch):
    monkeypatch.setattr(mtp, "_LEAST_VOCABULARY", 1)
    with LLM(model) as llm:
        drafts, head, widths = record_drafts(llm), speculator_of(llm).proposers[-1]._backend, []
        sample = head.sample
        head.sample = lambda rows: widths.extend(np.isfinite(head.logits()).sum(1)) or sample(rows)
        for token in (7, 990):
            llm.generate(PROMPT, SamplingParams(max_tokens=9, logit_bias={token: 100}))
            assert drafts[-1][1][0] == token
            assert 250 <= widths[-1] < 330 if token == 7 else widths[-1] > 990


@pytest.mark.parametrize("pages_on_demand", [True, False])
def test_a_head_gets_no_memory_that_the_context_needs(pages_on_demand):
    footprint = Footprint(2**30, 0, 0, 1, 1, 2**16, 16, state_bytes=2**22, pages_on_demand=pages_on_demand)
    roomy, tight = (plan_capacity(Options(), footprint, context, context) for context in (2**12, 2**20))
    fitted = leave_room(2**27, roomy, Options(), footprint)
    assert (fitted.max_num_seqs, fitted.max_model_len) == (roomy.max_num_seqs, roomy.max_model_len)
    assert fitted.num_blocks * 2**16 + fitted.num_slots * 2**22 + 2**27 <= 2**30
    assert leave_room(2**27, tight, Options(), footprint) is None
    assert leave_room(2**24, tight, Options(), footprint) == (tight if pages_on_demand else None)
