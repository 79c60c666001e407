"""Models that embed and score: published ones, and tiny random ones of each family."""

import json
import random
import string

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.checkpoints import save_weights
from tests.support.families import FAMILIES

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
HARBOUR = "The harbour froze in January, and the ferry waited at the pier until the ice-breaker came from the north. "
MIXED_TEXTS = [
    "a",
    "Where do pandas live?",
    "  Leading spaces,\ttabs\r\nand CAPITALS; naïve café résumé.  ",
    "Die Brücke über den Fluß wurde 1911 gebaut.",
    "Мост через реку построили в прошлом веке.",
    "这座桥是上个世纪建成的。",
    "この橋は前世紀に建てられました。",
    "이 다리는 지난 세기에 지어졌습니다.",
    "بُني الجسر في القرن الماضي",
    "यह पुल पिछली सदी में बना था",
    "สะพานนี้สร้างขึ้นในศตวรรษที่แล้ว",
    "🙂 ﬁne \x00 zero\u200bwidth ½ ①",
    "def area(r):\n    return 3.14 * r ** 2  # [SEP] <s> [MASK]",
    "x" * 300,
    HARBOUR * 4,
    HARBOUR * 40,  # which every one of them truncates
]
CLASSIFIER = "AutoModelForSequenceClassification"
SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
TOKENS = [*SPECIAL, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), ":", "yes", "no"]
CONTEXT = 128

# No size is a multiple of a tile, and windows are shorter than the longer texts.
_SIZES = {"vocab_size": len(TOKENS), "max_position_embeddings": CONTEXT, "pad_token_id": 1}
_SIZES |= {"bos_token_id": 2, "eos_token_id": 3}
_ENCODER = _SIZES | {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 3, "num_attention_heads": 6}
_ROBERTA = _ENCODER | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_MODERN = {"local_attention": 22, "global_attn_every_n_layers": 2, "cls_token_id": 2, "sep_token_id": 3}
# By name: the model_type, and the config.
POOLING_FAMILIES = {
    "bert": ("bert", _ENCODER),
    "roberta": ("roberta", _ROBERTA),
    "xlm_roberta": ("xlm-roberta", _ROBERTA),
    "camembert": ("camembert", _ROBERTA),
    "nomic_bert": ("nomic_bert", _ENCODER),
    "modernbert": ("modernbert", _ENCODER | _MODERN),
    "embedding_gemma": ("gemma3_text", FAMILIES["gemma3"][1] | _SIZES | {"use_bidirectional_attention": True}),
    "qwen3": ("qwen3", FAMILIES["qwen3"][1] | _SIZES),
    "qwen3_5": (FAMILIES["qwen3_5"][0], FAMILIES["qwen3_5"][1] | _SIZES),
}


def save_family(folder, family, kind="AutoModel", **changes):
    model_type, config = POOLING_FAMILIES[family]
    labels = {"num_labels": 1} if kind == CLASSIFIER else {}
    save_weights(folder, model_type, config | labels | changes, "float32", kind=kind)
    _save_letter_tokenizer(folder, has_token_types=family in ("bert", "nomic_bert"))
    return folder


def save_modules(source, folder, *modules, **settings):
    """Has sentence-transformers write the model's files, with these modules after the transformer."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    model = SentenceTransformer(modules=[Transformer(str(source)), *modules], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


def letters(count, seed=0):
    """A text of this many tokens."""
    rng = random.Random(f"{count} {seed}")
    return "".join(rng.choice("abcdfghijk") + rng.choice(["", "", " "]) for _ in range(count)).strip()


def embed(llm, inputs, **keywords):
    return np.array([result.outputs.embedding for result in llm.embed(inputs, **keywords)], np.float32)


def score(llm, query, documents, **keywords):
    return np.array([result.outputs.score for result in llm.score(query, documents, **keywords)])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def least_cosine(first, second):
    return (unit(first) * unit(second)).sum(-1).min()


def hidden_states(reference, ids):
    import torch

    with torch.no_grad():
        return reference(torch.tensor([ids])).last_hidden_state[0].numpy()


def _save_letter_tokenizer(folder, has_token_types):
    """WordPiece with a token for each letter, so that a text's length is known and nothing is downloaded."""
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(TOKENS)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if has_token_types else "[CLS] $A [SEP] [SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", 2), ("[SEP]", 3)])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {f"{token[1:-1].lower()}_token": token for token in SPECIAL}
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_token_types]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
