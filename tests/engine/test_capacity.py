import pytest

from tokenmill import InvalidInputError, ModelLoadError
from tokenmill.backends.backend import Footprint
from tokenmill.engine.cache.capacity import plan_capacity
from tokenmill.options import Options

MIB = 2**20


def plan(free=2000, per_token=0, windows=(None,), state=0, **options):
    footprint = Footprint(free * MIB, 1000 * MIB, 0, per_token, 0, MIB, 16, windows, state * MIB)
    return plan_capacity(Options(**options), footprint, 8192, 8192)


def test_a_growing_pool_stays_within_the_free_memory():
    capacity = plan()
    assert (capacity.num_blocks, capacity.idle_blocks, capacity.max_model_len) == (900, 225, 8192)
    assert plan(free=100_000).idle_blocks == 4096


@pytest.mark.parametrize("options", [{"kv_cache_memory_bytes": 9 * MIB + 5}, {"free": 1010}])
def test_the_context_shrinks_to_the_pool_with_a_notice(caplog, options):
    assert plan(**options).max_model_len == 144
    assert "context is 144 and not 8192" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": 900}, r"needs 1000.0 MiB.* 900.0 MiB is available.*`weight_format`"),
        ({"per_token": MIB, "max_num_batched_tokens": 1000}, "lower `max_num_batched_tokens`"),
        ({"state": 20, "max_num_seqs": 64}, r"64 sequences needs 1.3 GiB, and 899.0 MiB is available.*`max_num_seqs`"),
        ({"kv_cache_memory_bytes": 1000}, "`kv_cache_memory_bytes` is 1000 bytes.* 1048576"),
        ({"kv_cache_memory_bytes": 1500 * MIB}, "`kv_cache_memory_bytes` is 1.5 GiB.* 1000.0 MiB"),
        (
            {"kv_cache_memory_bytes": MIB, "max_model_len": 17},
            "`max_model_len` 17.*`kv_cache_memory_bytes` to 2097152",
        ),
    ],
)
def test_what_cannot_fit_is_refused(options, message):
    with pytest.raises(ModelLoadError, match=message):
        plan(**options)


def test_the_context_cannot_pass_the_models_own():
    with pytest.raises(InvalidInputError, match=r"max_model_len is 8193.* 8192"):
        plan(max_model_len=8193)


def test_a_step_of_unchunked_prompts_fits_the_memory():
    assert plan(per_token=1000, enable_chunked_prefill=False).max_step_tokens == 8192
    capacity = plan(per_token=MIB // 4, enable_chunked_prefill=False)
    assert (capacity.max_step_tokens, capacity.max_step_outputs, capacity.num_blocks) == (1000, 256, 675)


def test_the_default_number_of_sequences_fits_the_recurrent_state():
    capacity = plan(state=20)
    assert (capacity.max_num_seqs, capacity.num_slots, capacity.idle_slots, capacity.num_blocks) == (12, 17, 5, 594)
    assert plan(state=20, kv_cache_memory_bytes=800 * MIB).max_num_seqs == 2
    assert plan(state=20, max_num_seqs=40).max_num_seqs == 40
    assert plan(state=20, enable_prefix_caching=False).num_slots == 12
    assert plan(state=20, free=100_000).max_num_seqs == 256


def test_windows_let_a_pool_hold_a_longer_context():
    assert plan(windows=(None, None), kv_cache_memory_bytes=400 * MIB).max_model_len == 3200
    assert plan(windows=(None, 128), kv_cache_memory_bytes=400 * MIB).max_model_len == (400 - 25) * 16
