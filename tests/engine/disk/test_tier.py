"""A prefix comes back from disk for the same bits and the same owner alone, and the disk holds nobody up."""

import os
import random
import shutil
import threading
import time
from array import array
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from tests.support.adapters import save_adapter
from tests.support.checkpoints import copy, edit_json
from tests.support.disk import CAP, PROMPT, disk_of, disk_stats, flush, folder_bytes
from tests.support.drafts import add_mtp_head, always_draft
from tests.support.families import save_family
from tests.support.gguf_files import write_gguf
from tests.support.native import TIERS
from tests.support.scripted import assert_settles, scheduler_of, wait_until
from tests.support.vision import asking, noise, save_vision_model
from tokenmill import LLM, GenerationError, SamplingParams
from tokenmill.backends.cpu import _native
from tokenmill.engine.cache.disk import fingerprint, reader
from tokenmill.engine.cache.disk.archive import Archive
from tokenmill.engine.cache.disk.reader import Reader

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
IS_FASTER = Reader.is_faster


def ask(llm, ids=PROMPT, params=GREEDY, lora=None, **fields):
    [prepared] = llm._prepare_prompts({"prompt_token_ids": ids}, params, lora)
    [result] = llm._complete([prepared.with_request_fields(**fields)])
    return result


def run(model, ids=PROMPT, params=GREEDY, lora=None, fields=None, **options):
    """One request, in an engine of its own."""
    with LLM(model, **{"prefix_cache_disk": CAP} | options) as llm:
        return ask(llm, ids, params, lora, **fields or {})


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return add_mtp_head(save_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5"))


def test_a_restart_loses_less_than_a_block_and_writes_nothing_again(tiny):
    cold = run(tiny)
    with LLM(tiny, prefix_cache_disk=CAP) as llm:
        warm = ask(llm)
        flush(llm)
        assert (cold.num_cached_tokens, warm.num_cached_tokens, warm.outputs) == (0, 320, cold.outputs)
        assert ask(llm).num_cached_tokens == 320
        assert (disk_stats(llm).hit_tokens, disk_stats(llm).bytes_written) == (320, 0)
    assert run(tiny, PROMPT[:270] + [9] * 30).num_cached_tokens == 256


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_prompt_is_written_at_once_and_an_unfinished_answer_at_shutdown(tiny, hybrid, kind):
    model, params = tiny if kind == "dense" else hybrid, replace(GREEDY, max_tokens=150)
    prompt = PROMPT + run(model, params=params, prefix_cache_disk=0).outputs[0].token_ids
    with LLM(model, prefix_cache_disk=CAP, enable_speculation=False) as llm:
        engine, has_stopped = llm._model.engine, threading.Event()
        forward = engine.backend.forward

        def forward_until_closed(chunks):
            if chunks[0].first_position == 415:  # in the step that would complete a block
                has_stopped.set()
                wait_until(lambda: engine.core._is_closing)
                raise RuntimeError("the step was interrupted")
            forward(chunks)

        engine.backend.forward = forward_until_closed
        [prepared] = llm._prepare_prompts({"prompt_token_ids": PROMPT}, params, None)
        engine.submit([prepared.request], lambda _: None)
        wait_until(lambda: has_stopped.is_set() and disk_stats(llm).bytes_written)
    warm = run(model, prompt)
    assert (warm.num_cached_tokens, warm.outputs) == (400, run(model, prompt, prefix_cache_disk=0).outputs)


def test_short_prefixes_are_not_written(tiny, disk):
    run(tiny, PROMPT[:240])
    assert not list(disk.glob("*.kv"))


def test_it_is_off_unless_asked_for_and_says_so_without_a_prefix_cache(tiny, disk, caplog):
    with LLM(tiny) as llm:
        ask(llm)
    with caplog.at_level("INFO", "tokenmill"):
        run(tiny, enable_prefix_caching=False)
    assert "`prefix_cache_disk` has no effect" in caplog.text
    assert not disk.exists()


def test_a_folder_that_cannot_be_used_costs_only_the_tier(tiny, disk, caplog):
    disk.parent.mkdir()
    disk.write_text("")
    assert run(tiny).outputs == run(tiny, prefix_cache_disk=0).outputs
    assert "prefixes are not cached" in caplog.text


def test_whatever_decides_the_bits_is_a_miss_and_nothing_else(tiny, folder, tmp_path, monkeypatch):
    run(tiny)
    assert run(folder, threads=1, max_model_len=400, enable_speculation=False).num_cached_tokens
    for options in ({"weight_format": "int8"}, {"kv_cache_dtype": "u8"}, {"fields": {"cache_salt": b"x"}}):
        assert [bool(run(tiny, **options).num_cached_tokens) for _ in range(2)] == [False, True]
    with monkeypatch.context() as patch:
        run(tiny, kv_cache_dtype="f32")
        patch.setenv("TOKENMILL_ISA", TIERS[-1])
        assert len(TIERS) == 1 or not run(tiny, kv_cache_dtype="f32").num_cached_tokens
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "code_version", lambda: "another")
        assert not run(tiny).num_cached_tokens
    edit_json(folder / "config.json", rms_norm_eps=1e-3)
    assert not run(folder).num_cached_tokens
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.input_layernorm.weight"][0] += 1
    save_file(tensors, folder / "model.safetensors")
    assert not run(folder).num_cached_tokens
    gguf = tmp_path / "model.gguf"
    write_gguf(tiny, gguf)
    assert [run(gguf).num_cached_tokens for _ in range(2)] == [0, 320]


def test_the_context_counts_where_rope_depends_on_it(folder):
    edit_json(folder / "config.json", rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4})
    assert [run(folder, max_model_len=length).num_cached_tokens for length in (1000, 2000, 1000)] == [0, 0, 320]


@pytest.mark.parametrize("changed", ["native.so", "package/models/rope.py", "package/engine/cache/disk/archive.py"])
def test_any_change_to_the_kernels_or_the_code_changes_the_version(tmp_path, monkeypatch, changed):
    shutil.copytree(fingerprint._PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(fingerprint, "_PACKAGE", tmp_path / "package")
    monkeypatch.setattr(_native, "__file__", shutil.copy2(_native.__file__, tmp_path / "native.so"))
    before = fingerprint.code_version.__wrapped__()
    monkeypatch.setattr(fingerprint, "start_time", lambda: time.time() - 5)
    with (tmp_path / changed).open("ab") as file:
        file.write(b"\n")
    assert fingerprint.code_version.__wrapped__() != fingerprint.code_version.__wrapped__()  # newer than this process
    os.utime(tmp_path / changed, (0, 0))
    assert before != fingerprint.code_version.__wrapped__() == fingerprint.code_version.__wrapped__()


def test_an_adapter_is_known_by_its_content(tiny, tmp_path):
    for seed in (0, 1):
        save_adapter(tiny, tmp_path / str(seed), seed)

    def adapted(path, alpha=1):
        return run(tiny, lora="a", lora_modules={"a": {"path": path, "alpha": alpha}})

    cold, warm = adapted(tmp_path / "0"), adapted(copy(tmp_path / "0", tmp_path / "moved"))
    assert (warm.num_cached_tokens, warm.outputs) == (320, cold.outputs)
    others = [adapted(tmp_path / "1"), adapted(tmp_path / "0", alpha=2), run(tiny)]
    assert not any(result.num_cached_tokens for result in others)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_5"])
def test_a_prompt_with_images_needs_neither_encoding_nor_prefill(tmp_path, kind):
    save_vision_model(tmp_path / "model", kind)

    def chat(seed):
        with LLM(tmp_path / "model", prefix_cache_disk=CAP) as llm:
            [result] = llm.chat(asking("word " * 55, noise(40, 20, seed)), GREEDY)
            return result, llm._model.engine.core.runner.image_encoder.num_encoded

    (cold, _), (warm, num_encoded), (other, num_encoded_anew) = chat(0), chat(0), chat(1)
    assert (warm.outputs, num_encoded) == (cold.outputs, 0)
    assert warm.num_cached_tokens > len(warm.prompt_token_ids) - 24
    assert num_encoded_anew
    assert other.outputs != cold.outputs


def test_a_hybrid_resumes_beside_its_mtp_head_from_the_prompt_the_answer_or_a_branch(hybrid):
    params = replace(GREEDY, max_tokens=40)
    cold = run(hybrid, params=params, enable_speculation=False)
    with LLM(hybrid, prefix_cache_disk=CAP) as llm:
        always_draft(llm)
        warm = ask(llm, params=params)
        assert (warm.num_cached_tokens, warm.outputs) == (320, cold.outputs)
        assert llm._model.engine.stats().acceptance.drafted_tokens
    assert run(hybrid, PROMPT + cold.outputs[0].token_ids + [5]).num_cached_tokens == 368
    assert [run(hybrid, PROMPT[:280] + [token] * 50).num_cached_tokens for token in (5, 6)] == [0, 272]


def test_a_window_reads_only_what_it_needs(tmp_path):
    model = save_family(tmp_path / "model", "mistral")
    with LLM(model, prefix_cache_disk=CAP) as llm:
        ask(llm)
        flush(llm)
        written = disk_stats(llm).bytes_written
    with LLM(model, prefix_cache_disk=CAP) as llm:
        assert ask(llm, PROMPT[:300]).num_cached_tokens == 288
        assert disk_stats(llm).bytes_read < written / 5


def test_choices_and_beams_read_their_prompt_once(tiny):
    for params in (replace(GREEDY, n=8, temperature=1, seed=1), replace(GREEDY, best_of=3)):
        cold = run(tiny, params=params)
        with LLM(tiny, prefix_cache_disk=CAP) as llm:
            assert ask(llm, params=params).outputs == cold.outputs
            assert disk_stats(llm).hit_tokens == 320
            assert disk_stats(llm).bytes_read < 22 * llm._model.engine.backend.footprint.block_bytes * 1.2
            assert_settles(llm)


def test_choices_compute_what_the_disk_lacks_once(tiny, slow_disk):
    run(tiny)
    with LLM(tiny, prefix_cache_disk=CAP, max_num_batched_tokens=32) as llm:
        backend, computed = llm._model.engine.backend, []
        forward = backend.forward
        backend.forward = lambda chunks: (computed.extend(len(chunk.tokens) for chunk in chunks), forward(chunks))
        threading.Timer(0.2, slow_disk.set).start()
        ask(llm, PROMPT + [9] * 150, replace(GREEDY, n=4, temperature=1, max_tokens=1))
    assert sum(computed) == 160 + 3 * 16


def test_the_files_show_no_tokens_no_keys_and_no_hashes(tiny, disk):
    with LLM(tiny, prefix_cache_disk=CAP) as llm:
        ask(llm)
        flush(llm)
        pool, backend = scheduler_of(llm).cache.blocks.pool, llm._model.engine.backend
        hidden = [key[0] for key in pool._block_of] + [backend.read_cache(0, block)[:24] for block in pool._key_of]
    hidden += [array(kind, PROMPT[:6]).tobytes() for kind in "Bhiq"]
    everything = b"".join(path.read_bytes() for path in disk.iterdir())
    assert len(hidden) > 40
    assert not any(part in everything for part in hidden)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_damaged_piece_is_computed_and_written_again(tiny, hybrid, disk, kind, seed):
    rng, model, cap = random.Random(seed), tiny if kind == "dense" else hybrid, 2**22
    cold = run(model, prefix_cache_disk=cap)
    path = rng.choice(sorted(disk.glob("*.kv")))
    path.write_bytes(rng.randbytes(path.stat().st_size))
    results = [run(model, prefix_cache_disk=cap) for _ in range(2)]
    assert [result.outputs for result in results] == [cold.outputs] * 2
    assert results[1].num_cached_tokens == 320


def test_a_prompt_that_outgrows_the_cap_keeps_its_start(tmp_path, disk):
    model = save_family(tmp_path / "model", "llama", head_dim=128, max_position_embeddings=2048)
    prompt, cap = PROMPT * 6, 2**22
    cold, warm = (run(model, prompt, prefix_cache_disk=cap) for _ in range(2))
    assert 512 < warm.num_cached_tokens < 1500
    assert (warm.outputs, folder_bytes(disk) <= cap) == (cold.outputs, True)


@pytest.fixture
def slow_disk(monkeypatch):
    """Reads wait until the event is set."""
    released, read = threading.Event(), Archive.read
    monkeypatch.setattr(Archive, "read", lambda *arguments: released.wait(60) and read(*arguments))
    yield released
    released.set()


def test_others_go_on_while_a_prefix_is_read_and_its_request_may_leave(tiny, slow_disk):
    cold = run(tiny)
    with LLM(tiny, prefix_cache_disk=CAP) as llm:
        engine, restores = llm._model.engine, disk_of(llm).restorer.restores
        [leaving] = llm._prepare_prompts({"prompt_token_ids": PROMPT}, GREEDY, None)
        engine.submit([leaving.request], lambda _: None)
        wait_until(lambda: scheduler_of(llm).cache.blocks.pool.num_held == 20)
        assert len(ask(llm, [5, 6], replace(GREEDY, max_tokens=50)).outputs[0].token_ids) == 50
        assert restores
        engine.abort([leaving.request.id])
        assert_settles(llm)
        slow_disk.set()
        assert ask(llm).outputs == cold.outputs


def test_a_disk_that_hangs_is_given_up(tiny, slow_disk, monkeypatch):
    monkeypatch.setattr(reader, "_STUCK_SECONDS", 0.1)
    cold = run(tiny)
    with LLM(tiny, prefix_cache_disk=CAP) as llm:
        again = ask(llm)
        assert (again.num_cached_tokens, again.outputs) == (0, cold.outputs)
        monkeypatch.setattr(reader, "_STUCK_SECONDS", 600)  # the next request must not wait at all
        llm._model.engine.reset_prefix_cache(b"another owner")
        assert ask(llm).outputs == cold.outputs


def test_a_hit_is_skipped_where_computing_is_faster(tiny, monkeypatch):
    run(tiny)
    monkeypatch.setattr(Reader, "is_faster", IS_FASTER)
    for seconds_per_token, cached in ((1e-9, 0), (1, 320)):
        with LLM(tiny, prefix_cache_disk=CAP) as llm:
            disk_of(llm).reader.note_step(256, 256 * seconds_per_token)
            assert ask(llm).num_cached_tokens == cached


def test_a_reset_forgets_the_disk_at_once_and_for_good(tiny):
    with LLM(tiny, prefix_cache_disk=CAP) as llm:
        for _ in range(5):
            assert not ask(llm).num_cached_tokens
            llm._model.engine.reset_prefix_cache()
    assert not run(tiny).num_cached_tokens


def test_values_that_are_not_finite_do_not_stay_on_disk(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 2.0**20
    save_file(tensors, folder / "model.safetensors")
    for _ in range(2):
        with LLM(folder, prefix_cache_disk=CAP, kv_cache_dtype="f16", max_num_batched_tokens=8) as llm:
            with pytest.raises(GenerationError, match="not finite"):
                ask(llm)
            assert not disk_stats(llm).hit_tokens
