import inspect
import io
import json
import re
import textwrap

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.gguf_files import rewrite
from tests.support.llama_cpp import SOURCE, needs_llama_cpp
from tests.support.record_gguf import RECORDED
from tokenmill import LLM, SamplingParams
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.merges import merges_of
from tokenmill.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.gguf.vocabulary import Vocabulary
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.checkpoint.tokenizer.settings import build_tokenizer
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.tokenizer import Tokenizer

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
PUBLISHED = ["command-r", "deepseek-coder", "deepseek-llm", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt"]
PUBLISHED += ["falcon", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]


def vocabulary_of(kinds, model="gpt2", architecture="llama", **keys):
    """From each token's type."""
    keys = {"pre": "gpt-2", "merges": [], "scores": [0.0] * len(kinds)} | keys
    keys |= {"model": model, "tokens": list(kinds), "token_type": list(kinds.values())}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Vocabulary(Config("test", metadata | {"general.architecture": architecture}))


def built(vocabulary):
    return build_tokenizer(vocabulary.tokenizer_json(), vocabulary.tokenizer_settings())


def test_a_sentencepiece_vocabulary_encodes_as_sentencepiece_does():
    import sentencepiece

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
    ours = built(vocabulary)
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
        ("default", "I|'|M| camelCase| |123|45|!/|\n|a"),
        ("tekken-num3", "camel|Case| | |1|234|567|!\n/|123"),
        ("tiny_aya", "I'M|  |12|345| a"),
        ("superbpe", "many words |1|234| more"),
        ("kimi-k2", "I'M| camelCase| |123|45|漢字|a"),
        ("seed-coder", "a|!|\n|1|2"),
        ("exaone-moe", "many words|!\n|\n|1|2"),
        ("jais-2", "a|    |  | b"),
        ("viking", "a'b| c|,| d|1|2"),
    ],
)
def test_text_is_cut_into_words(pre, words):
    text = words.replace("|", "")
    pieces = built(vocabulary_of({"a": NORMAL}, pre=pre)).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in pieces) == words


@pytest.mark.parametrize(("keys", "ids"), [({}, [0]), ({"normalizer.nfc": True}, [])])
def test_accents_are_composed_only_where_the_file_asks(keys, ids):
    assert built(vocabulary_of({"e": NORMAL}, pre="qwen2", **keys)).encode("e\u0301").ids == ids


@pytest.mark.parametrize(
    ("pre", "endings", "others"),
    [
        ("gpt-4o", ["<|return|>", "<|call|>", "<|endoftext|>"], ["<|end|>", "<|start|>"]),
        ("gpt-4o", ["<|end|>", "<|endoftext|>"], ["<|user|>"]),
        ("glm4", ["<|user|>", "<|observation|>", "<|endoftext|>"], ["<|assistant|>"]),
        ("gpt-2", ["<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"], ["</s>", "<|turn>"]),
        ("gpt-2", ["</s>", "<|eot|>", "[EOS]", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], ["<|fim_middle|>"]),
        ("solar-open", ["<|flush|>", "<|calls|>"], ["<|end|>"]),
    ],
)
def test_the_tokens_that_end_a_turn(pre, endings, others):
    for kind in (NORMAL, CONTROL, USER_DEFINED):
        vocabulary = vocabulary_of(dict.fromkeys(endings + others, kind), pre=pre)
        assert sorted(vocabulary.ending_ids()) == list(range(len(endings)))
        assert built(vocabulary).encode("".join(endings)).ids == list(range(len(endings)))
        assert built(vocabulary).decode(list(range(len(endings))), skip_special_tokens=True) == ""


def test_gemma_4_starts_with_bos_whatever_its_file_says():
    kinds, keys = {"<bos>": CONTROL, "a": NORMAL}, {"bos_token_id": 0, "add_bos_token": False}
    assert built(vocabulary_of(kinds, "gemma4", **keys)).encode("a").ids == [0, 1]
    assert built(vocabulary_of(kinds, "llama", add_space_prefix=False, **keys)).encode("a").ids == [1]


@pytest.mark.parametrize("scores", [None, [0, 0, 0, -1, -2, -3]])
def test_a_sentencepiece_vocabulary_has_defaults(scores):
    kinds = {"<unk>": 2, "<a>": CONTROL, "<z>": CONTROL} | dict.fromkeys(("▁", "a", "▁a"), NORMAL)
    vocabulary = vocabulary_of(kinds, "llama", scores=scores)
    assert (built(vocabulary).encode("a").ids, vocabulary.ending_ids()) == ([1, 5], [2])


def test_a_missing_pre_tokenizer_is_the_default_one(caplog):
    missing, default = (vocabulary_of({"a": NORMAL}, pre=pre) for pre in (None, "default"))
    assert missing.tokenizer_json() == default.tokenizer_json()
    assert caplog.text.count("tokenizer.ggml.pre is missing") == 1


def test_an_added_token_is_written_as_it_is_spelled(tmp_path):
    def edit(keys, _):
        keys["tokenizer.ggml.tokens"][20], keys["tokenizer.ggml.token_type"][20] = "<café>", USER_DEFINED

    tokenizer = Tokenizer(open_checkpoint(rewrite(RECORDED / "qwen3.gguf", tmp_path / "m.gguf", edit)))
    assert Detokenizer(tokenizer, skip_special_tokens=True, starts_text=True).push(20) == "<café>"
    assert tokenizer.decode([20]) == "<café>"


def test_chat_templates_have_names(tmp_path):
    def edit(keys, _):
        keys |= {"tokenizer.chat_template": "a", "tokenizer.chat_template.rag": "b"}
        keys["tokenizer.chat_templates"] = ["rag"]

    chat, params = [{"role": "user", "content": "c"}], SamplingParams(max_tokens=1)
    with LLM(rewrite(RECORDED / "qwen3.gguf", tmp_path / "m.gguf", edit)) as llm:
        assert llm.chat(chat, params)[0].prompt == "a"
        assert llm.chat(chat, params, chat_template_kwargs={"chat_template": "rag"})[0].prompt == "b"


def assert_encodes_as_expected(name, changes):
    path = SOURCE / f"models/ggml-vocab-{name}.gguf"
    tokenizer = built(Vocabulary(Config(name, read_gguf(path).metadata | changes)))
    mark = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(mark).split(mark)
    for text, ids in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False).ids == [int(word) for word in ids.split()], text


@needs_llama_cpp
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_vocabularies(name):
    assert_encodes_as_expected(name, {})


@needs_llama_cpp
def test_gemma_s_vocabulary_as_sentencepiece():
    """Gemma 3's files have scores and no merges. A piece's score falls with its id."""
    scores = [-float(index) for index in range(2**18)]
    assert_encodes_as_expected("gemma-4", {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores})


def patterns_in_llama_cpp():
    """Reads from its source the regexes that each name of a pre-tokenizer stands for."""
    source = re.sub(r"(?m)^\s*//.*", "", (SOURCE / "src/llama-vocab.cpp").read_text())
    by_type, string = {}, r'"(?:[^"\\]|\\.)*"'
    for labels, body in re.findall(r"((?:case \w+:\s*|default:\s*)+)regex_exprs = \{(.*?)\};", source, re.DOTALL):
        for kind in re.findall(r"PRE_TYPE_(\w+)", labels) or ["DEFAULT"]:
            by_type[kind] = [json.loads(text) for text in re.findall(string, body)]
    branches = re.findall(r'((?:tokenizer_pre == "[^"]+"[\s|]*)+)\) \{\s*pre_type = \w+?PRE_TYPE_(\w+)', source)
    return {name: by_type[kind] for names, kind in branches for name in re.findall('"([^"]+)"', names)}


@needs_llama_cpp
def test_words_are_cut_as_the_patterns_of_llama_cpp_cut_them():
    theirs = patterns_in_llama_cpp()
    assert theirs.keys() - PRE_TOKENIZERS.keys() == {"mmbert", "nemotron-3.5-embed", "soprano", "whitespace"}
    assert PRE_TOKENIZERS.keys() <= theirs.keys()
    text = (SOURCE / "models/ggml-vocab-gpt-2.gguf.inp").read_text()
    text += "camelCase I'M 한글 a/b!\n/ ก\u0e34น。 (x|y) `z`"
    text = re.sub("[\u0410-\u042f]", "", text)  # its patterns know letter case in ASCII alone

    def words(patterns):
        splits = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        return tokenizers.pre_tokenizers.Sequence(splits).pre_tokenize_str(text)

    # It has code in place of a pattern for these, and DeepSeek's published vocabulary is checked above.
    others = {"kimi-k2", "afmoe", "tiny_aya", "cohere2moe", "deepseek-llm"}
    differing = [
        name for name in PRE_TOKENIZERS.keys() - others if words(PRE_TOKENIZERS[name].patterns) != words(theirs[name])
    ]
    assert not differing


@needs_llama_cpp
def test_each_pre_tokenizer_skips_merges_and_adds_bos_as_in_llama_cpp():
    source = re.sub("//.*", "", (SOURCE / "src/llama-vocab.cpp").read_text())
    branches = re.findall(r'((?:tokenizer_pre == "[^"]+"[\s|]*)+)\) \{(\s*pre_type[^}]*)', source)
    bodies = {name: body for names, body in branches for name in re.findall('"([^"]+)"', names)}
    for name, pre_tokenizer in PRE_TOKENIZERS.items():
        assert pre_tokenizer.ignore_merges == ("ignore_merges = true" in bodies[name]), name
        assert pre_tokenizer.adds_bos == ("add_bos = true" in bodies[name] or "GEMMA4" in bodies[name]), name
