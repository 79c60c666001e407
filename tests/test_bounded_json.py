"""The limits on JSON from clients."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import bounded_json
from tokenmill.bounded_json import MAX_DIGITS, MAX_SCALARS, MAX_STRINGS, MAX_VALUES, JsonLimitError, parse_json
from tokenmill.request_memory import REQUEST_MEMORY

TEXTS = st.text('\\"[{,:a\né🦦', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=20,
)


def count(value, kind):
    children = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return isinstance(value, kind) + sum(count(child, kind) for child in children)


@given(VALUES, st.integers(1, 9), st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_values_and_counts_are_right_wherever_the_pieces_end(value, piece_size, is_ascii, encoding):
    text = json.dumps(value, ensure_ascii=is_ascii)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bounded_json, "_PIECE_SIZE", piece_size)
        assert parse_json("body", text.encode(encoding)) == value
        assert bounded_json._count(text.encode())[:2] == (count(value, list | dict), count(value, str))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("item", "limit"), [("1", MAX_VALUES), ("0.5", MAX_VALUES), ("null", MAX_VALUES), ('"a"', MAX_STRINGS)]
)
def test_too_many_values_are_refused_before_parsing(monkeypatch, item, limit, encoding):
    monkeypatch.delattr(bounded_json, "_Parser")
    with pytest.raises(JsonLimitError, match=str(limit)):
        parse_json("body", ('{"ids": [' + f"{item}," * limit + "1]}").encode(encoding), ["ids"])


def test_only_token_ids_come_in_long_lists():
    ids = [7] * (MAX_SCALARS + 1)
    assert parse_json("body", json.dumps({"ids": [ids]}), ["ids"]) == {"ids": [ids]}
    with pytest.raises(JsonLimitError, match=str(MAX_SCALARS)):
        parse_json("body", json.dumps({"tools": {"ids": ids}}), ["ids"])


def test_lone_surrogates_are_replaced_in_keys_and_values():
    assert parse_json("body", r'{"a\ud800": ["\udc00", "\ud83e\udda6"]}') == {"a\ufffd": ["\ufffd", "🦦"]}


def test_integers_have_a_limit():
    assert parse_json("body", "9" * MAX_DIGITS) == 10**MAX_DIGITS - 1
    with pytest.raises(JsonLimitError, match="digits"):
        parse_json("body", "9" * (MAX_DIGITS + 1))


@pytest.mark.parametrize(
    ("value", "num_bytes"), [("a" * 10**6, 10**6), ("a" * 10**6 + "🦦", 4 * 10**6)], ids=["narrow", "wide"]
)
def test_what_is_parsed_is_counted(value, num_bytes):
    with REQUEST_MEMORY.account() as account:
        parse_json("body", json.dumps(value))
        assert account.num_bytes == pytest.approx(num_bytes, rel=0.01)
