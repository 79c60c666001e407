"""Remakes tests/data/gguf/pooling: what llama.cpp's converter writes for very small models that embed or score.

Beside the files goes what sentence-transformers makes of each. Usage: python -m tests.support.record_pooling
"""

import json
import string
import tempfile
from pathlib import Path

from tests.support import converter
from tests.support.checkpoints import edit_json
from tests.support.gguf_files import rewrite
from tests.support.pooling import CLASSIFIER, letters, save_family, save_modules

RECORDED = Path(__file__).parents[1] / "data/gguf/pooling"
QUERY, TEXTS = "a Bc", [letters(1), f"{letters(9)} é", letters(45)]
_SIZES = {"hidden_size": 16, "intermediate_size": 6, "num_attention_heads": 2, "num_hidden_layers": 2}
_SIZES |= {"vocab_size": 100}
_DECODER = {"head_dim": 8, "query_pre_attn_scalar": 8}
_ROPES = {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}
_GEMMA = _DECODER | {"layer_types": None, "num_hidden_layers": 6, "rope_parameters": _ROPES, "sliding_window": 24}
_NOMIC = {"n_embd": 16, "n_inner": 6, "n_layer": 2, "n_head": 2, "n_positions": 8192, "rotary_emb_base": 1000}
_NOMIC |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
_NOMIC |= dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False)
_NOMIC |= {"rotary_emb_interleaved": False}
_JUDGING = "{query} [SEP] {document} [SEP]"


def _save_bpe(folder, pair="[CLS] $A [SEP] $B [SEP]", single="[CLS] $A [SEP]"):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, *"ĠÃ©|", "ab", "yes", "no"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("a", "b")]))
    tokenizer.add_special_tokens(tokens[:5])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("[CLS]", 2), ("[SEP]", 3)])
    tokenizer.save(str(folder / "tokenizer.json"))


def _save_sentencepiece(folder, name, tokenizer_class, **options):
    import sentencepiece

    lines = iter([*(letters(30, seed) for seed in range(50)), string.ascii_letters])
    with (folder / name).open("wb") as file:
        options |= {"vocab_size": 80, "minloglevel": 2, "normalization_rule_name": "identity"}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))


def _embedders(root):
    """Yields each one's name, its folder, and its results."""
    import torch
    from sentence_transformers.base.modules import Dense, Normalize
    from sentence_transformers.sentence_transformer.modules import Pooling

    dense = [Dense(16, 7, False, torch.nn.Identity()), Dense(7, 16, False, torch.nn.Identity())]
    cases = {
        "bert": ({}, "cls", []),
        "nomic_bert": ({"max_position_embeddings": 2048}, "mean", []),
        "modernbert": ({}, "mean", []),
        "embedding_gemma": (_GEMMA, "mean", dense),
        "qwen3": (_DECODER, "lasttoken", []),
    }
    for name, (changes, mode, head) in cases.items():
        source, folder = save_family(root / "sources" / name, name, **_SIZES | changes), root / name
        if name == "embedding_gemma":
            ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "add_dummy_prefix": False}
            pieces = {"bos_piece": "<bos>", "eos_piece": "<eos>", "user_defined_symbols": ["é"]}
            _save_sentencepiece(source, "tokenizer.model", "GemmaTokenizer", model_type="bpe", **ids | pieces)
            edit_json(source / "tokenizer_config.json", add_bos_token=True, add_eos_token=True)
        elif name in ("modernbert", "qwen3"):
            _save_bpe(source)
        results = save_modules(source, folder, Pooling(16, mode), *head, Normalize()).encode(TEXTS, batch_size=1)
        for path in source.iterdir():
            (folder / path.name).write_bytes(path.read_bytes())
        if name == "nomic_bert":
            edit_json(folder / "config.json", remove=["max_position_embeddings"], **_NOMIC)
        yield name, folder, results


def _rerankers(root):
    import torch
    from sentence_transformers import CrossEncoder
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for family in ("roberta", "xlm_roberta", "modernbert"):
        pooling = {"classifier_pooling": "mean"} if family == "modernbert" else {}
        folder = save_family(root / f"{family}_reranker", family, CLASSIFIER, **_SIZES | pooling)
        if family == "xlm_roberta":
            _save_sentencepiece(folder, "sentencepiece.bpe.model", "XLMRobertaTokenizer")
            edit_json(folder / "config.json", bos_token_id=0, eos_token_id=2)
        else:
            _save_bpe(folder, *["[CLS] $A [SEP] [SEP] $B [SEP]"] * (family == "roberta"))
        reference = CrossEncoder(str(folder), activation_fn=torch.nn.Identity())
        yield folder.name, folder, reference.predict([(QUERY, text) for text in TEXTS], batch_size=1)

    folder = save_family(root / "qwen3_reranker", "qwen3", "AutoModelForCausalLM", **_SIZES | _DECODER)
    _save_bpe(folder, "$A $B", "$A")
    (folder / "README.md").write_text("# Qwen3-Reranker")  # by which the converter knows one
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompts = [tokenizer(_JUDGING.format(query=QUERY, document=text), return_tensors="pt") for text in TEXTS]
    with torch.no_grad():
        logits = torch.stack([model(**prompt).logits[0, -1] for prompt in prompts])
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    yield folder.name, folder, (logits[:, yes] - logits[:, no]).numpy()


def main():
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        cases = [*_embedders(Path(scratch)), *_rerankers(Path(scratch))]
        flag = "--sentence-transformers-dense-modules"
        converter.convert([(folder, RECORDED / f"{name}.gguf", "f32", flag) for name, folder, _ in cases])
        judge = (RECORDED / "qwen3_reranker.gguf").replace(RECORDED / "unedited")
        own_prompt = {"tokenizer.chat_template.rerank": _JUDGING}
        rewrite(judge, RECORDED / "qwen3_reranker.gguf", lambda keys, _: keys.update(own_prompt))
        judge.unlink()
    lines = [f"{json.dumps(name)}: {json.dumps(results.astype(float).round(6).tolist())}" for name, _, results in cases]
    (RECORDED / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
