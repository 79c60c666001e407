import inspect
import io
import json
import textwrap

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.converter import LLAMA_CPP, needs_llama_cpp
from tests.support.gguf_files import rewrite
from tests.support.record_gguf import RECORDED
from tokenmill import LLM, SamplingParams
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.merges import merges_of
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.gguf.splittings import SPLITTINGS
from tokenmill.checkpoint.gguf.vocabulary import Vocabulary

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
PUBLISHED = ["command-r", "deepseek-coder", "deepseek-llm", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt"]
PUBLISHED += ["phi-3", "qwen2", "qwen35", "refact", "starcoder"]


def vocabulary_of(kinds, model="gpt2", architecture="llama", **keys):
    """From each token's type."""
    keys = {"pre": "gpt-2", "merges": [], "scores": [0.0] * len(kinds)} | keys
    keys |= {"model": model, "tokens": list(kinds), "token_type": list(kinds.values())}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Vocabulary(Config("test", metadata | {"general.architecture": architecture}))


def built(vocabulary):
    return tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json())


def test_a_sentencepiece_vocabulary_encodes_as_sentencepiece_does():
    import sentencepiece
    import tokenizers

    lines, model = inspect.getsource(textwrap).splitlines(), io.BytesIO()
    options = {"byte_fallback": True, "remove_extra_whitespaces": False, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=700, minloglevel=2, **options
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    metadata = {
        "model": "llama",
        "tokens": [theirs.id_to_piece(i) for i in range(700)],
        "scores": [theirs.get_score(i) for i in range(700)],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 441,
        "bos_token_id": 1,
    }
    vocabulary = Vocabulary(Config("test", {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}))
    ours = tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json())
    for line in [*inspect.getsource(json).splitlines(), "🦦 café\n\tend"]:
        assert ours.encode(line).ids == [1, *theirs.encode(line)]


@given(st.lists(st.text("ab▁\0🦦", max_size=5), unique=True, max_size=40))
def test_merges_are_the_cuts_whose_halves_are_tokens(tokens):
    cuts = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))]
    assert merges_of(tokens) == [f"{left} {right}" for left, right in cuts if left in tokens and right in tokens]


@pytest.mark.parametrize(
    ("keys", "pieces"),
    [
        ({}, "▁a <|end|> ▁ ▁a"),
        ({"add_space_prefix": False}, "a <|end|> ▁a"),
        ({"metaspace.prepend_scheme": "first"}, "▁a <|end|> ▁a"),
        ({"model": "gemma4", "merges": ["▁ a"]}, "a <|end|> ▁a"),
        ({"architecture": "phi3", "add_space_prefix": False}, "a <|end|> a"),
    ],
)
def test_spaces_around_a_control_token(keys, pieces):
    kinds = dict.fromkeys(("▁", "a", "▁a"), NORMAL) | {"<|end|>": CONTROL}
    encoding = built(vocabulary_of(kinds, **{"model": "llama"} | keys)).encode("a<|end|> a")
    assert [list(kinds)[index] for index in encoding.ids] == pieces.split()


def test_gemma_s_runs_of_spaces_are_spelled_with_spaces():
    kinds = dict.fromkeys(("▁", "a", "▁a"), NORMAL) | dict.fromkeys(("  ", "   "), USER_DEFINED)
    assert built(vocabulary_of(kinds, "llama", add_space_prefix=False)).encode("a   a    a").ids == [1, 4, 1, 4, 2]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("glm4", "I|'M| camelCase| |123|45|!/\n|ก|ิน漢字|.a"),
        ("qwen2", "I|'M| camelCase| |1|2|3|!\n|/ก|ิน|.a"),
        ("qwen35", "I|'M| camelCase| |1|2|3|!\n|/กิน|.a"),
        ("tekken", "I|'M| camel|Case| |1|2|3|!\n/|กิน|.a"),
        ("gpt-4o", "I'M| camel|Case| |123|45|!\n/|กิน|.a"),
        ("deepseek-llm", "I|'|M| camelCase| |1|2|3|!|\n|/|漢字|.|a"),
        ("deepseek-v3", "I|'M| camelCase| |123|45|!\n|漢字|กิน|.a"),
    ],
)
def test_text_is_cut_into_words(pre, words):
    text = words.replace("|", "")
    pieces = built(vocabulary_of({"a": NORMAL}, pre=pre)).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in pieces) == words


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_only_some_vocabularies_compose_accents(pre):
    ids = built(vocabulary_of({"e": NORMAL}, pre=pre)).encode("e\u0301").ids
    assert (not ids) == pre.startswith(("qwen", "deepseek-r1", "mpt", "olmo"))


@pytest.mark.parametrize(
    ("pre", "endings", "others"),
    [
        ("gpt-4o", ["<|return|>", "<|call|>", "<|endoftext|>"], ["<|end|>", "<|start|>"]),
        ("gpt-4o", ["<|end|>", "<|endoftext|>"], ["<|user|>"]),
        ("glm4", ["<|user|>", "<|observation|>", "<|endoftext|>"], ["<|assistant|>"]),
        ("gpt-2", ["<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"], ["</s>", "<|turn>"]),
    ],
)
def test_the_tokens_that_end_a_turn(pre, endings, others):
    for kind in (CONTROL, USER_DEFINED):
        vocabulary = vocabulary_of(dict.fromkeys(endings + others, kind), pre=pre)
        assert sorted(vocabulary.ending_ids()) == list(range(len(endings)))
    assert not vocabulary_of(dict.fromkeys(endings, NORMAL), pre=pre).ending_ids()


def test_chat_templates_have_names(tmp_path):
    def edit(keys, _):
        keys |= {"tokenizer.chat_template": "a", "tokenizer.chat_template.rag": "b"}
        keys["tokenizer.chat_templates"] = ["rag"]

    chat, params = [{"role": "user", "content": "c"}], SamplingParams(max_tokens=1)
    with LLM(rewrite(RECORDED / "qwen3.gguf", tmp_path / "m.gguf", edit)) as llm:
        assert llm.chat(chat, params)[0].prompt == "a"
        assert llm.chat(chat, params, chat_template_kwargs={"chat_template": "rag"})[0].prompt == "b"


def assert_encodes_as_expected(name, changes):
    path = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    tokenizer = built(Vocabulary(Config(name, read_gguf(path).metadata | changes)))
    mark = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(mark).split(mark)
    for text, ids in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False).ids == [int(word) for word in ids.split()], text


@needs_llama_cpp
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_vocabularies(name):
    # The ids for Qwen3.5 are of text that was not composed first, though its own tokenizer does that.
    assert_encodes_as_expected(name, {"tokenizer.ggml.normalizer.nfc": False} if name == "qwen35" else {})


@needs_llama_cpp
def test_gemma_s_vocabulary_as_sentencepiece():
    """Gemma 3's files have scores and no merges. A piece's score falls with its id."""
    scores = [-float(index) for index in range(2**18)]
    assert_encodes_as_expected("gemma-4", {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores})
