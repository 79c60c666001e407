"""Prompt ids and streamed text against transformers' AutoTokenizer, over every layout of files that it loads."""

import base64
import inspect
import io
import itertools
import json
import random
import shutil
import string
import textwrap
from copy import copy
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.checkpoints import SMOL, edit_json
from tokenmill import SamplingParams
from tokenmill.checkpoint.folder import read_folder
from tokenmill.checkpoint.tokenizer.byte_level import CHARACTER_OF
from tokenmill.errors import ModelLoadError
from tokenmill.models import registry
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.space_cleanup import clean_up_spaces, settled_length
from tokenmill.text.tokenizer import Tokenizer

CORPUS = inspect.getsource(textwrap).splitlines()
FRAGMENTS = [" ", "  ", "    ", "\n", "\n\n", "\t", "the", " text", " width", "camelCase", "I'M", "'s", " n't", " ."]
FRAGMENTS += [" ' ", "1", "12345", "é", "e\u0301", "ﬁ", "漢字", "ก\u0e34น", "🦦", "▁", "!/\n"]
FRAGMENTS += ["<mark>", "<café>", "<x>"]
SIZE = 500


def write_json(path, values):
    path.write_text(json.dumps(values))


def token(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "special": True} | flags


@cache
def trained_byte_level():
    """Its pipeline is unlike that of any class, so the ids show whose was used."""
    built = tokenizers.Tokenizer(models.BPE())
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    built.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=SIZE - 2, initial_alphabet=alphabet, show_progress=False)
    built.train_from_iterator([*CORPUS, *["12345 camelCase I'M ก\u0e34น!/\n"] * 50], trainer)
    built.add_special_tokens(["<|endoftext|>", "<s>"])
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", SIZE - 1)])
    return built.to_str()


@cache
def trained_sentencepiece(**options):
    import sentencepiece

    model = io.BytesIO()
    as_llama = {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False}
    as_llama |= {"normalization_rule_name": "identity", "user_defined_symbols": "<x>,▁▁▁▁", "control_symbols": "<c>"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=SIZE,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **as_llama | options,
    )
    return model.getvalue()


def byte_level_json(folder):
    (folder / "tokenizer.json").write_text(trained_byte_level())


def json_without_post_processor(folder):
    write_json(folder / "tokenizer.json", json.loads(trained_byte_level()) | {"post_processor": None})


def vocab_and_merges(folder):
    tokenizers.Tokenizer.from_str(trained_byte_level()).model.save(str(folder))


def ranked_bytes():
    byte_of = {character: byte for byte, character in CHARACTER_OF.items()}
    vocab = json.loads(trained_byte_level())["model"]["vocab"]
    return [base64.b64encode(bytes(map(byte_of.get, piece))).decode() for piece in sorted(vocab, key=vocab.get)]


def tiktoken_model(folder):
    (folder / "tokenizer.model").write_text("".join(f"{piece} {rank}\n" for rank, piece in enumerate(ranked_bytes())))


def tekken_json(folder):
    config = {"pattern": r" ?\p{L}+|\p{N}|\s+", "default_vocab_size": SIZE - 20, "default_num_special_tokens": 6}
    vocab = [{"rank": rank, "token_bytes": piece} for rank, piece in enumerate(ranked_bytes())]
    special = [{"rank": rank, "token_str": text} for rank, text in enumerate(("<unk>", "<s>", "</s>", "[INST]"))]
    write_json(folder / "tekken.json", {"config": config, "vocab": vocab, "special_tokens": special})


def wordpiece_vocab(folder):
    words = sorted({word for line in CORPUS for word in line.split() if word.isalpha()})[:300]
    letters = [prefix + letter for letter in string.ascii_letters + "é漢.'<>" for prefix in ("", "##")]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *words])
    (folder / "vocab.txt").write_text("".join(f"{text}\n" for text in tokens))


def wordpiece_json(folder):
    wordpiece_vocab(folder)
    tokenizers.BertWordPieceTokenizer(str(folder / "vocab.txt"), lowercase=False).save(str(folder / "tokenizer.json"))


def sentencepiece_model(name="tokenizer.model", **options):
    return lambda folder: (folder / name).write_bytes(trained_sentencepiece(**options))


def sentencepiece_json(style):
    """The layouts of Llama 2's, Gemma's and T5's tokenizer.json."""

    def write(folder):
        import sentencepiece

        proto = trained_sentencepiece(model_type="unigram") if style == "t5" else trained_sentencepiece()
        trained = sentencepiece.SentencePieceProcessor(model_proto=proto)
        vocab = {trained.id_to_piece(index): index for index in range(len(trained))}
        if style == "t5":
            built = tokenizers.Tokenizer(models.Unigram([(p, trained.get_score(i)) for p, i in vocab.items()], 0))
            built.pre_tokenizer, built.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        else:
            cuts = [(piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece))]
            merges = [pair for pair in cuts if vocab.keys() >= set(pair)]
            built = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
            is_llama = style == "llama"
            built.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁")] * is_llama + [normalizers.Replace(" ", "▁")]
            )
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            built.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * is_llama)
        built.add_special_tokens(["<unk>", "<s>", "</s>"])
        built.add_tokens([tokenizers.AddedToken("▁▁▁▁", normalized=False)])
        built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        built.save(str(folder / "tokenizer.json"))

    return write


def published(repository, *names):
    def write(folder):
        for name in (*names, "tokenizer_config.json", "config.json"):
            shutil.copy(hf_hub_download(repository, name), folder)

    return write


def listed(folder, *tokens):
    """An added_tokens_decoder as transformers saves it, with those of tokenizer.json first."""
    path = folder / "tokenizer.json"
    saved = (
        {str(entry.pop("id")): entry for entry in json.loads(path.read_text())["added_tokens"]} if path.exists() else {}
    )
    return saved | {str(SIZE + place): entry for place, entry in enumerate(tokens)}


def configure(folder, **keys):
    edit_json(folder / "tokenizer_config.json", **keys)


def with_added_tokens_decoder(folder):
    tokens = [token("<mark>", special=False, normalized=True), token("<café>", special=False)]
    tokens += [token("<|end|>", lstrip=True, rstrip=True), token("<|pad|>", special=False)]
    configure(folder, added_tokens_decoder=listed(folder, *tokens), eos_token="<|end|>", pad_token="<|pad|>")
    write_json(folder / "special_tokens_map.json", {"eos_token": "<unread>"})
    write_json(folder / "added_tokens.json", {"<unread>": SIZE})


def with_changed_flags(folder):
    tokens = {index: entry | {"rstrip": True, "normalized": True} for index, entry in listed(folder).items()}
    configure(folder, added_tokens_decoder=tokens | {"3": token("<renamed>")})


def with_older_files(folder):
    write_json(folder / "added_tokens.json", {"<|end|>": SIZE + 1, "<mark>": SIZE, "<a>": SIZE + 2})
    names = {"eos_token": "<|end|>", "pad_token": token("<|pad|>", lstrip=True)}
    write_json(folder / "special_tokens_map.json", names | {"additional_special_tokens": ["<a>", "<b>"]})


def with_keys(**keys):
    return lambda folder: configure(folder, **keys)


BYTE_LEVEL_CLASSES = ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer", "RobertaTokenizer"]
AS_T5 = {"model_type": "unigram", "normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}
SENTENCEPIECE_CLASSES = ["PreTrainedTokenizerFast", "LlamaTokenizer", "GemmaTokenizerFast", "CodeLlamaTokenizer"]
# Each layout, with the classes that it is tried under.
LAYOUTS = {
    "byte-level json": (byte_level_json, [None, *BYTE_LEVEL_CLASSES, "Qwen3_5Tokenizer", "LlamaTokenizerFast"]),
    "json without post-processor": (json_without_post_processor, [None, "GPT2Tokenizer"]),
    "vocab and merges": (vocab_and_merges, BYTE_LEVEL_CLASSES),
    "tiktoken": (tiktoken_model, [None]),
    "tekken": (tekken_json, [None]),
    "llama json": (sentencepiece_json("llama"), SENTENCEPIECE_CLASSES),
    "gemma json": (sentencepiece_json("gemma"), [None, "GemmaTokenizer"]),
    "unigram json": (sentencepiece_json("t5"), [None, "LlamaTokenizer"]),
    "bpe model": (sentencepiece_model(), SENTENCEPIECE_CLASSES),
    "bpe model without prefix": (sentencepiece_model(add_dummy_prefix=False, byte_fallback=False), [None]),
    "unigram model": (sentencepiece_model(**AS_T5), [None, "LlamaTokenizer"]),
    "spiece.model": (sentencepiece_model("spiece.model", **AS_T5), ["T5Tokenizer"]),
    "sentencepiece.bpe.model": (sentencepiece_model("sentencepiece.bpe.model", **AS_T5), ["XLMRobertaTokenizer"]),
    "vocab.txt": (wordpiece_vocab, ["BertTokenizer"]),
    "wordpiece json": (wordpiece_json, [None, "BertTokenizerFast"]),
}
SETTINGS = [
    with_keys(),
    with_added_tokens_decoder,
    with_changed_flags,
    with_older_files,
    with_keys(bos_token="<s>", eos_token="<new>", add_bos_token=True, add_eos_token=True, legacy=True),
    with_keys(add_bos_token=False, add_prefix_space=False, legacy=False, additional_special_tokens=["<mark>", "the"]),
    with_keys(add_prefix_space=True, image_token="<x>", extra_special_tokens={"audio_token": "<mark>"}),
    with_keys(pad_token=token("<mark>", __type="AddedToken", rstrip=True), extra_special_tokens=["<a>"]),
    with_keys(do_lower_case=False, strip_accents=True, tokenize_chinese_chars=False, extra_ids=2),
    with_keys(split_special_tokens=True, clean_up_tokenization_spaces=True),
    with_keys(
        clean_up_tokenization_spaces=True, clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output=True
    ),
]
MODEL_TYPES = [model_type for model_type, _ in registry.FAMILIES.values()]
MODEL_TYPES += ["gemma3", "gemma4", "idefics3", "llava", "mistral3", "smolvlm", "qwen3_5", "qwen3_5_moe"]
MODEL_TYPES += [
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "kimi_k25",
    "muse_glimmer",
    "qwen4",
    "qwen4_moe",
    "qwen4_exp",
]


def with_model_type(model_type):
    return lambda folder: edit_json(folder / "config.json", model_type=model_type)


def with_mistral_regex(**config):
    def write(folder):
        saved = json.loads(trained_byte_level())
        saved["model"]["vocab"] |= {entry["content"]: entry["id"] for entry in saved["added_tokens"]}
        saved["model"]["vocab"] |= {f"filler{index}": index for index in range(SIZE, 100_001)}
        write_json(folder / "tokenizer.json", saved)
        edit_json(folder / "config.json", model_type="mistral", **config)
        configure(folder, fix_mistral_regex=True)

    return write


def cases():
    """Each case is a list of folders, and a folder is the steps that write it."""
    for name, (write, classes) in LAYOUTS.items():
        for tokenizer_class in classes:
            named = with_keys(tokenizer_class=tokenizer_class)
            yield pytest.param([(write, named, step) for step in SETTINGS], id=f"{name}, {tokenizer_class}")
    pairs = [(byte_level_json, *pair) for pair in itertools.combinations(SETTINGS, 2)]
    yield pytest.param(pairs, id="pairs of settings")
    remote_code = {"tokenizer_class": "GPT2Tokenizer", "auto_map": {"AutoTokenizer": ["code.Tokenizer", None]}}
    for keys in ({}, {"tokenizer_class": "GPT2TokenizerFast"}, {"tokenizer_class": "LlamaTokenizer"}, remote_code):
        write = byte_level_json if keys else sentencepiece_json("llama")
        # Without a class, these would read this vocabulary as WordPiece or Unigram, which transformers fails at.
        names = [name for name in MODEL_TYPES if keys or name not in ("bert", "nomic_bert", "camembert", "xlm-roberta")]
        folders = [(write, with_keys(**keys), with_model_type(name)) for name in names]
        yield pytest.param(folders, id=f"model types, {' '.join(map(str, keys.values()))}")
    yield pytest.param(
        [[with_mistral_regex()], [with_mistral_regex(transformers_version="5.0.0")]], id="Mistral's regex"
    )
    yield pytest.param([[published(SMOL, "tokenizer.json", "special_tokens_map.json")]], id="SmolLM2")
    yield pytest.param([[published("openai-community/gpt2", "vocab.json", "merges.txt")]], id="GPT-2")
    t5 = [[published("google-t5/t5-small", name)] for name in ("tokenizer.json", "spiece.model")]
    yield pytest.param(t5, id="T5")


def write_folder(folder, *steps):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", {"model_type": "llama"})
    write_json(folder / "tokenizer_config.json", {})
    (folder / "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    for step in steps:
        step(folder)
    return folder


def load(folder):
    return Tokenizer(read_folder("test", folder))


def stream(tokenizer, ids, skip_special_tokens):
    """Goes on with a copy after each token, while the original is given another."""
    detokenizer, text = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens, starts_text=True), ""
    for token_id in ids:
        text += detokenizer.push(token_id)
        original, detokenizer = detokenizer, copy(detokenizer)
        original.push(200)
    return text + detokenizer.flush()


def read_ranks(path):
    """Stands in for the tiktoken package, which transformers needs only to read these lines."""
    return {base64.b64decode(piece): int(rank) for piece, rank in map(str.split, Path(path).read_text().splitlines())}


@pytest.mark.parametrize("folders", list(cases()))
def test_ids_and_streamed_text_are_those_of_transformers(tmp_path, monkeypatch, folders):
    from transformers import AutoTokenizer
    from transformers.convert_slow_tokenizer import TikTokenConverter

    monkeypatch.setattr(TikTokenConverter, "load_tiktoken_bpe", staticmethod(read_ranks))
    for place, steps in enumerate(folders):
        folder, chance = write_folder(tmp_path / str(place), *steps), random.Random(place)
        ours, theirs = load(folder), AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        added = theirs.added_tokens_decoder
        assert repr(ours.backend.get_added_tokens_decoder()) == repr(added), folder
        assert ours.named_tokens == theirs.special_tokens_map, folder
        fragments = FRAGMENTS + [entry.content for entry in added.values() if entry.content != "<FILL_ME>"]
        unusual_ids = [*added, *range(260), len(theirs) + 3]
        for _ in range(25):
            text = "".join(chance.choices(fragments, k=chance.randrange(12)))
            ids = theirs.encode(text, add_special_tokens=False)
            assert ours.encode(text, add_special_tokens=False) == ids, (folder, text)
            assert ours.encode(f"a{text}") == theirs.encode(f"a{text}"), (folder, text)
            for _ in range(chance.randrange(3)):
                ids.insert(chance.randint(0, len(ids)), chance.choice(unusual_ids))
            ids = ids[chance.randrange(3) :]
            assert ours.decode(ids) == theirs.decode(ids), (folder, ids)
            for skip in (False, True):
                assert stream(ours, ids, skip) == theirs.decode(ids, skip_special_tokens=skip), (folder, ids)


def test_a_gemma_model_keeps_a_byte_level_tokenizer_that_names_no_class(tmp_path):
    """transformers would take it for Gemma's own, and lose the spaces."""
    tokenizer = load(write_folder(tmp_path, byte_level_json, with_model_type("gemma2")))
    assert tokenizer.encode("the text") == tokenizers.Tokenizer.from_str(trained_byte_level()).encode("the text").ids


def test_a_token_that_the_config_forgets_keeps_its_id(tmp_path):
    """transformers would split it, though the model was trained on the id."""
    keys = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": {str(SIZE - 2): token("<|endoftext|>")}}
    tokenizer = load(write_folder(tmp_path, byte_level_json, with_keys(**keys)))
    assert tokenizer.encode("<|endoftext|><s>", add_special_tokens=False) == [SIZE - 2, SIZE - 1]


@pytest.mark.parametrize(
    ("write", "name"),
    [(vocab_and_merges, "merges.txt"), (tiktoken_model, "tokenizer.model"), (wordpiece_vocab, "vocab.txt")],
)
def test_files_saved_on_windows_give_the_same_ids(tmp_path, write, name):
    folder = write_folder(tmp_path, write)
    ids = load(folder).encode(" ".join(CORPUS[:50]))
    (folder / name).write_text((folder / name).read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert load(folder).encode(" ".join(CORPUS[:50])) == ids
    assert max(ids) > 255


def test_kimi_s_ranks_are_used_with_its_own_pattern(tmp_path):
    added = {SIZE: token("[BOS]"), SIZE + 2: token("<|tool_call_begin|>", special=False)}
    keys = with_keys(tokenizer_class="TikTokenTokenizer", added_tokens_decoder=added, bos_token="[BOS]")
    tokenizer = load(write_folder(tmp_path, tiktoken_model, keys, with_model_type("kimi_k2")))
    words = ["I'M", " camel", "Case", " ", "123", "45", "漢字", "aก\u0e34น", "!/\n"]
    cuts = [end for _, (_, end) in tokenizer.backend.pre_tokenizer.pre_tokenize_str("".join(words))]
    assert cuts == list(itertools.accumulate(map(len, words)))
    ids = tokenizer.encode("[BOS]<|tool_call_begin|>")
    assert ids == [SIZE, SIZE + 2]
    assert stream(tokenizer, ids, skip_special_tokens=True) == "<|tool_call_begin|>"


def with_file(name, text):
    return lambda folder: (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], "tokenizer.json is missing, and so are .*tokenizer.model.*copy"),
        ([with_file("vocab.json", "{}")], "merges.txt is missing"),
        ([vocab_and_merges, with_file("merges.txt", "not there")], "vocab.json cannot be read"),
        ([with_file("tokenizer.model", "version https://git-lfs")], "git lfs pull"),
        ([with_file("tokenizer.model", "<html>")], "tokenizer.model is not a whole SentencePiece"),
        ([with_file("tokenizer.model", "YQ== 0\nYg=")], "tokenizer.model has a line that is not a token"),
        ([with_file("tekken.json", '{"special_tokens": []}')], "tekken.json is not a Tekken vocabulary"),
        ([with_file("vocab.txt", "a\nb")], "vocab.txt lacks the unk_token"),
        ([with_file("tekken.json", "{}")], "tekken.json .*lists no special tokens"),
        ([tiktoken_model, with_keys(added_tokens_decoder={10**12: token("a")})], "is not of this model"),
        ([byte_level_json, with_keys(added_tokens_decoder={"a": 1})], "tokenizer_config.json: added_tokens_decoder"),
        ([byte_level_json, with_file("added_tokens.json", '{"<a>": "b"}')], "added_tokens.json: .*<a>"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, steps, message):
    with pytest.raises(ModelLoadError, match=message):
        load(write_folder(tmp_path, *steps))


@given(end=st.none() | st.integers(0, 8000), changes=st.dictionaries(st.integers(-400, 400), st.integers(0, 255)))
def test_a_damaged_sentencepiece_file_loads_or_is_refused(tmp_path_factory, end, changes):
    data = bytearray(trained_sentencepiece())
    for offset, byte in changes.items():
        data[offset] = byte
    folder = write_folder(tmp_path_factory.getbasetemp() / "damaged")
    (folder / "tokenizer.model").write_bytes(data[:end])
    try:
        tokenizer = load(folder)
    except ModelLoadError:
        return
    assert tokenizer.encode("the text")


@given(st.lists(st.sampled_from([*" '.ntsvrex", " '", " n", "'t"]), max_size=12))
def test_spaces_are_cleaned_up_alike_wherever_a_stream_is_cut(pieces):
    text = "".join(pieces)
    for cut in range(len(text)):
        settled = settled_length(text[:cut])
        assert clean_up_spaces(text[:settled]) + clean_up_spaces(text[settled:]) == clean_up_spaces(text)


def test_only_an_answer_loses_its_leading_space(tmp_path):
    tokenizer = load(write_folder(tmp_path, sentencepiece_model()))
    for starts_text, text in ((True, "the"), (False, " the")):
        detokenizer = Detokenizer(tokenizer, skip_special_tokens=True, starts_text=starts_text)
        assert "".join(map(detokenizer.push, tokenizer.encode("the"))) == text


@pytest.mark.parametrize(
    ("stop", "text", "num_tokens"), [(None, "the    é\né the", 10), ("\n", "the    é", 5), ("<c>", "the    é\né", 8)]
)
def test_a_chat_s_bytes_arrive_in_order_and_stop_on_time(scripted, folder, stop, text, num_tokens):
    (folder / "tokenizer.json").unlink()
    sentencepiece_model()(folder)
    write_json(folder / "tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"})
    write_json(folder / "special_tokens_map.json", {})
    pieces = ["▁the", "▁▁▁▁", *(f"<0x{byte:02X}>" for byte in "é\né".encode()), "<c>", "▁the", "</s>"]
    llm, _ = scripted(list(map(load(folder).backend.token_to_id, pieces)), model=folder)
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(stop=stop)
    [whole] = llm.chat(messages, params)[0].outputs
    assert (whole.text, len(whole.token_ids)) == (text, num_tokens)
    assert "".join(delta.text for delta in llm.stream(messages, params)) == text


def test_a_run_of_bytes_goes_on_after_a_flush(tmp_path):
    tokenizer = load(write_folder(tmp_path, sentencepiece_model()))
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=True, starts_text=True)
    ids = [tokenizer.backend.token_to_id(f"<0x{byte:02X}>") for byte in "é".encode()]
    assert ["".join(map(detokenizer.push, ids)) + detokenizer.flush() for _ in range(2)] == ["é", "é"]
