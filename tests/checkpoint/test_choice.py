"""Which model a name means: on the Hub, and among a repository's files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import InvalidInputError, ModelLoadError
from tokenmill.checkpoint.hub.names import is_hub_name, parse_hub_name
from tokenmill.checkpoint.hub.selection import model_files
from tokenmill.checkpoint.shards import choose_gguf

SIDE_FILES = [f"{kind}-m-Q8_0.gguf" for kind in ("mmproj", "mtp", "eagle3", "dflash", "dspark", "imatrix", "._")]
SIDE_FILES += ["a-mtp-Q4_K_M.gguf", "a-Q8_0.imatrix.gguf", "MTP/mtp-m-Q4_K_M.gguf", "a.MMPROJ-f16.gguf"]
SPLIT = [f"Q4_K_M/m-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("tag", "chosen", "others"),
    [
        ("", "m-Q4_K_M.gguf", ["m-Q8_0.gguf", "m-BF16.gguf"]),
        ("", "m.q8_0.GGUF", ["m-Q4_K_S.gguf", "m-BF16.gguf"]),
        ("", "m-IQ2_M.gguf", ["m-Q5_K_M.gguf"]),
        ("", SPLIT[0], [SPLIT[1], "m-Q8_0.gguf"]),
        ("", "m-UD-Q4_K_M.gguf", ["m-Q8_0.gguf"]),
        ("Q8_0", "m-Q8_0.gguf", []),
        ("q4_k_m", "m-Q4_K_M.gguf", [*SPLIT, "m-Q4_K_M-00001-of-00002.gguf"]),
        ("Q4_K_M", "m.Q4_K_M.gguf", ["m-UD-Q4_K_M.gguf", "m-Q4_K_M-fp16.gguf", "m-MTP-Q4_K_M.gguf"]),
        ("Q4_K_M", SPLIT[0], ["A-UD-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf", ["m-Q4_K_M.gguf"]),
        ("Q4_K", "m-Q4_K.gguf", ["a-Q4_K_M.gguf", "a-IQ4_K.gguf"]),
        ("f16", "m-F16.gguf", ["m-BF16.gguf"]),
        ("a-mtp-q4_k_m.gguf", "a-mtp-Q4_K_M.gguf", ["m-Q4_K_M.gguf"]),
        ("m-Q4_K_M-00002-of-00002.gguf", SPLIT[0], SPLIT[1:]),
    ],
)
def test_the_gguf_model_that_a_tag_means(tag, chosen, others):
    assert choose_gguf("repo", [*SIDE_FILES, *others, chosen, "README.md"], tag) == chosen


def test_models_that_all_have_a_side_files_word_in_their_names():
    names = ["imatrix.gguf", "m-imatrix-Q8_0.gguf", "m-imatrix-Q4_K_M.gguf"]
    assert choose_gguf("repo", names) == names[-1]


def test_a_side_file_never_stands_in_for_a_model():
    with pytest.raises(ModelLoadError, match=r"no GGUF file named Q8_0; name one of m-F16.gguf$"):
        choose_gguf("repo", [*SIDE_FILES, "m-F16.gguf"], "Q8_0")
    with pytest.raises(ModelLoadError, match="has no GGUF model"):
        choose_gguf("repo", SIDE_FILES[:7], "Q8_0")


@pytest.mark.parametrize(
    ("listed", "chosen"),
    [
        (["tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json", "merges.txt"], ["tokenizer.json"]),
        (["tokenizer.model", "added_tokens.json"], ["tokenizer.model", "added_tokens.json"]),
        (["tekken.json", "tokenizer.model"], ["tekken.json", "tokenizer.model"]),
        (["vocab.json", "merges.txt", "m.gguf"], ["vocab.json", "merges.txt"]),
    ],
)
def test_any_tokenizer_is_downloaded_unless_tokenizer_json_replaces_it(listed, chosen):
    assert model_files("repo", "", ["config.json", "model.safetensors", *listed]) == ["config.json", *chosen]


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        (["config.json", "model.safetensors"], "has no tokenizer"),
        (["config.json", "tokenizer.json", "pytorch_model.bin"], "has only pickled weights"),
        (["config.json", "tokenizer.json", "onnx/model.onnx", "training_args.bin"], "has no model.safetensors"),
        (["adapter_config.json", "adapter_model.safetensors", "tokenizer.json"], "is a PEFT adapter"),
    ],
)
def test_a_repository_without_a_model_says_what_it_lacks(listed, message):
    with pytest.raises(ModelLoadError, match=f"^repo {message}"):
        model_files("repo", "", listed)


@pytest.mark.parametrize(
    ("name", "tag", "revision"),
    [
        ("a/b:latest", "", None),
        ("hf.co/a/b", "", None),
        ("HF.co/a/b:Q8_0", "Q8_0", None),
        ("huggingface.co/a/b:latest", "", None),
        ("hf://a/b", "", None),
        ("https://huggingface.co/a/b/", "", None),
        ("https://huggingface.co/a/b?library=transformers", "", None),
        ("https://huggingface.co/a/b/tree/v2", "", "v2"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3/Q8_0", "Q8_0", "refs/pr/3"),
        ("https://huggingface.co/a/b/blob/main/config.json", "", None),
        ("https://huggingface.co/a/b/resolve/main/big/m%20x.gguf?download=true", "big/m x.gguf", None),
    ],
)
def test_the_ways_to_name_a_repository(name, tag, revision):
    assert parse_hub_name("model", name) == ("a/b", tag, revision)


@pytest.mark.parametrize("name", ["https://example.com/a/b", "hf.co/datasets/a/b", "hf.co/a/b/tree/%2Fetc", "a/b/c"])
def test_what_names_no_model_on_the_hub(name):
    assert not is_hub_name(name)


def test_a_link_and_a_flag_must_agree_on_the_revision():
    with pytest.raises(InvalidInputError, match="revision is v3, and the link names v2"):
        parse_hub_name("model", "hf.co/a/b/tree/v2", "v3")


@given(st.lists(st.sampled_from(["hf.co/", "a", "/", ".", "%2E", "%2F", "/tree/", ":", "?", "\n", "a/b"])).map("".join))
def test_no_name_leads_out_of_the_cache(name):
    if is_hub_name(name):
        repo_id, _, revision = parse_hub_name("model", name)
        assert all(part not in ("", ".", "..") for part in f"{repo_id}/{revision}".split("/"))
