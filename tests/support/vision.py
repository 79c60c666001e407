"""Images, tiny models that see, and transformers as the reference for both."""

import base64
import io
import json
from copy import deepcopy

import numpy as np
from PIL import Image

from tests.support import checkpoints
from tests.support.families import FAMILIES

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIGLIP = {"hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 3, "num_attention_heads": 3}
_SIGLIP |= {"image_size": 48, "patch_size": 4}
_QWEN = {"hidden_size": 40, "intermediate_size": 50, "depth": 3, "num_heads": 2, "patch_size": 4}
_QWEN |= {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]}
_QWEN_SIZES = {"size": {"shortest_edge": 256, "longest_edge": 4096}, "patch_size": 4}
_QWEN_IDS = {"image_token_id": "<image>", "vision_start_token_id": "<start>", "vision_end_token_id": "<end>"}
_GEMMA_IDS = {"image_token_index": "<image>", "boi_token_index": "<start>", "eoi_token_index": "<end>"}
_IDEFICS_SIZES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
_IDEFICS = ("llama", _SIGLIP, {"scale_factor": 3}, {"image_token_id": "<image>"}, _IDEFICS_SIZES, "<image>")
_QWEN_REST = (_QWEN, {}, _QWEN_IDS, _QWEN_SIZES, "<start><image><end>")
_GEMMA4 = {"hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 3, "head_dim": 12, "patch_size": 2}
_GEMMA4 |= {"num_attention_heads": 4, "num_key_value_heads": 4, "position_embedding_size": 210}
_UNIFIED = {"patch_size": 2, "mm_embed_dim": 36, "output_proj_dims": 36, "mm_posemb_size": 70}
_GEMMA4_IDS = {"image_token_id": "<image>", "boi_token_id": "<start>", "eoi_token_id": "<end>"}
_GEMMA4_REST = (_GEMMA4_IDS, {"patch_size": 2, "max_soft_tokens": 70}, "<image>")
# The text family, the vision config, other keys, the tokens' keys, the processor's config and the template's marker.
SEEING = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "gemma3": (
        "gemma3",
        _SIGLIP,
        {"mm_tokens_per_image": 36},
        _GEMMA_IDS,
        {"size": {"height": 48, "width": 48}},
        "<start>",
    ),
    "gemma4": ("gemma4", _GEMMA4 | {"use_clipped_linears": True}, {}, *_GEMMA4_REST),
    "gemma4_moe": ("gemma4_moe", _GEMMA4 | {"standardize": True, "num_key_value_heads": 2}, {}, *_GEMMA4_REST),
    "gemma4_unified": ("gemma4_unified", _UNIFIED, {"audio_config": {"audio_embed_dim": 4}}, *_GEMMA4_REST),
    "qwen3_vl": ("qwen3", *_QWEN_REST),
    "qwen3_vl_moe": ("qwen3_moe", *_QWEN_REST),
    "qwen3_5": ("qwen3_5", *_QWEN_REST),
    "qwen3_5_moe": ("qwen3_5_moe", *_QWEN_REST),
    **{kind: (kind, *_QWEN_REST) for kind in ("qwen4", "qwen4_moe", "qwen4_exp")},
}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}\n{% endfor %}assistant:"
)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def asking(text, *images):
    return [
        {
            "role": "user",
            "content": [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}],
        }
    ]


def save_vision_model(folder, kind, dtype="float32", vision_changes=(), **changes):
    """With a tokenizer of bytes, so that it needs no network."""
    import tokenizers

    from benchmarks.random_model import save_byte_tokenizer

    family, vision, others, ids, processor, marker = deepcopy(SEEING[kind])
    folder.mkdir(exist_ok=True)
    save_byte_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>", "<start>", "<end>", "<fake_token_around_image>", "<end_of_utterance>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    model_type, text = deepcopy(FAMILIES[family])
    text |= {"model_type": model_type, "pad_token_id": 0}
    if kind == "gemma4_moe":
        text["use_bidirectional_attention"] = "vision"
    text |= changes
    vision.update(vision_changes)
    processor |= {key: vision[key] for key in vision.keys() & {"pooling_kernel_size"}}
    if "qwen" in kind:
        vision["out_hidden_size"] = text["hidden_size"]
        text["rope_parameters"] = {"rope_theta": 100.0, **text.get("rope_parameters", {}), "mrope_section": [4, 2, 1]}
    config = {"text_config": text, "vision_config": vision, "tie_word_embeddings": text["tie_word_embeddings"]}
    config |= others | {key: tokenizer.token_to_id(token) for key, token in ids.items()}
    model_type = "gemma4" if kind == "gemma4_moe" else kind
    checkpoints.save_weights(folder, model_type, config, dtype, kind="AutoModelForImageTextToText")
    if model_type == "gemma4":
        _fit_gemma4_encoder(folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("MARKER", marker))
    return folder


def _fit_gemma4_encoder(path):
    """Each clamp cuts off some values. The queries' norms scale the scores, which the attention itself does not."""
    import safetensors.torch

    tensors = safetensors.torch.load_file(path)
    for name, values in tensors.items():
        if name.endswith(("_min", "_max")):
            tensors[name] = (1 + values) * (-1 if name.endswith("_min") else 1)
        elif "vision_tower" in name and "q_norm" in name:
            tensors[name] = values * len(values) ** -0.5
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def tiny_inputs(folder, kind, messages):
    """As transformers makes them, from its image processors. Its Qwen and Gemma 4 processors would need torchvision."""
    import transformers

    settings = json.loads((folder / "preprocessor_config.json").read_text())
    names = {"boi_token": "<start>", "eoi_token": "<end>", "image_token": "<image>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), extra_special_tokens=names
    )
    text = tokenizer.apply_chat_template(
        messages, chat_template=(folder / "chat_template.jinja").read_text(), tokenize=False
    )
    images = images_of(messages)
    if kind == "gemma3":
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(**settings), tokenizer, image_seq_length=36
        )
    elif "gemma4" in kind:
        if kind == "gemma4_unified":  # whose processor joins each token's patches into one
            settings |= {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1}
        inputs = dict(transformers.Gemma4ImageProcessorPil(**settings)(images, return_tensors="pt"))
        runs = ["<start>" + "<image>" * int(count) + "<end>" for count in inputs.pop("num_soft_tokens_per_image")]
        return inputs | _with_runs(tokenizer, text, runs)
    elif "qwen" not in kind:
        processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessorPil(**settings), tokenizer, 16)
    else:
        inputs = transformers.Qwen2VLImageProcessorPil(**settings)(images, return_tensors="pt")
        runs = ["<image>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
        return {**inputs, **_with_runs(tokenizer, text, runs)}
    return dict(processor(images=[images], text=[text], return_tensors="pt"))


def _with_runs(tokenizer, text, runs):
    import torch

    first, *rest = text.split("<image>")
    ids = torch.tensor([tokenizer.encode(first + "".join(run + after for run, after in zip(runs, rest, strict=True)))])
    return {"input_ids": ids, "mm_token_type_ids": (ids == tokenizer.image_token_id).long()}


def images_of(messages):
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    return [part["image"] for part in parts if part["type"] == "image"]


def reference_logprobs(reference, inputs):
    import torch

    inputs = {key: values for key, values in inputs.items() if key != "attention_mask"}
    if reference.config.model_type == "gemma4_unified":
        # Its `forward` lets an image's tokens see ahead in the full layers too. These masks of its own do not, which
        # agrees with Gemma 4's other models and with llama.cpp.
        types = inputs["mm_token_type_ids"]
        inputs["attention_mask"] = reference.create_masks_for_generate(
            reference.config, types[..., None].float(), None, None, None, types
        )
    with torch.no_grad():
        return reference(**inputs).logits[0].log_softmax(-1).numpy()


def worst_error(result, reference, inputs):
    """Over every logprob of the prompt and the answer, once the prompts are known to be equal."""
    import torch

    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    answer = torch.tensor([result.outputs[0].token_ids])
    whole = dict(inputs)
    for key in whole.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        whole[key] = torch.cat([whole[key], answer if key == "input_ids" else answer * 0], dim=1)
    expected = reference_logprobs(reference, whole)
    rows = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return max(abs(entry.logprob - expected[i, token]) for i, row in enumerate(rows) for token, entry in row.items())
