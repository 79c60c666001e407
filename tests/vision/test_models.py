import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.support import checkpoints
from tests.support.vision import SEEING, SMOL_VLM, asking, images_of, noise, tiny_inputs, worst_error
from tokenmill import LLM, InvalidInputError, ModelLoadError, SamplingParams
from tokenmill.checkpoint.hub.cache import fetch
from tokenmill.vision.images import read_image

KIND = "AutoModelForImageTextToText"
PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3, prompt_logprobs=1)
WORDS = asking("The lighthouse keeper climbed the stairs every evening, and lit the lamp. " * 2)
TWO_TURNS = [
    *asking("What is it?", noise(70, 30)),
    {"role": "assistant", "content": "Sand."},
    *asking("And these?", noise(9, 25, 1), noise(200, 260, 2)),
]


@pytest.mark.parametrize("kind", SEEING)
def test_a_random_checkpoint_matches_transformers(vision_model, kind, caplog):
    folder = vision_model(kind)
    with LLM(folder, kv_cache_dtype="f32", max_num_batched_tokens=23) as llm:
        llm._model.engine.core.runner.image_encoder._encoder.max_rows = 50
        result, plain = llm.chat([TWO_TURNS, WORDS], PARAMS)
    reference = checkpoints.reference_model(folder, KIND)
    assert worst_error(result, reference, tiny_inputs(folder, kind, TWO_TURNS)) < 2e-3
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]
    with LLM(folder, weight_format="int8") as llm:
        image_error, text_error = map(
            checkpoints.median_difference, (result, plain), llm.chat([TWO_TURNS, WORDS], PARAMS)
        )
    assert 0 < image_error < 2 * text_error


def test_smolvlm_matches_transformers():
    """With tiles of the real size, but 3 and not 17."""
    sizes = {"size": {"longest_edge": 1024}}
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM, **sizes)
    reference = checkpoints.reference_model(SMOL_VLM, KIND)
    with LLM(SMOL_VLM, mm_processor_kwargs=sizes) as llm:
        for images in ([], [noise(16, 6).resize((640, 240))]):
            messages = asking("Describe what you see.", *images)
            text = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
            assert worst_error(llm.chat(messages, PARAMS)[0], reference, inputs) < 0.02


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_any_size_is_cut_as_transformers_cuts_it(vision_model, kind):
    rng = np.random.default_rng(0)
    with LLM(vision_model(kind)) as llm:
        for width, height in [
            (1, 1),
            (1, 150),
            (199, 1),
            (48, 48),
            *np.rint(2 ** rng.uniform(2, 9, (12, 2))).astype(int),
        ]:
            messages = asking("Hi", noise(width, height))
            [result] = llm.chat(messages, SamplingParams(max_tokens=1))
            assert result.prompt_token_ids == tiny_inputs(vision_model(kind), kind, messages)["input_ids"][0].tolist()
        for size in ((1, 30000), (30000, 1)):  # which transformers refuses for Qwen
            assert llm.chat(asking("Hi", noise(*size)), SamplingParams(max_tokens=1))[0].outputs[0].token_ids


@pytest.mark.parametrize("splits", [True, False])
def test_smolvlm_sees_the_pixels_that_its_processor_makes(splits):
    processor = transformers.AutoProcessor.from_pretrained(fetch(SMOL_VLM), do_image_splitting=splits)
    [image] = images_of(messages := asking("Hi", noise(333, 201)))
    expected = processor(text=[processor.apply_chat_template(messages, add_generation_prompt=True)], images=[[image]])
    with LLM(SMOL_VLM, mm_processor_kwargs={"do_image_splitting": splits}) as llm:
        our_processor, [prepared] = llm._model.processor, llm._prepare_chats(messages, None, None, {})
    pixels = [
        our_processor.normalize(tile).transpose(2, 0, 1)
        for tile in our_processor.preprocess(read_image("image", image))
    ]
    np.testing.assert_allclose(pixels, expected["pixel_values"][0], atol=1e-6)
    ids = prepared.request.prompt_token_ids
    assert ids == list(expected["input_ids"][0])
    assert ids.count(our_processor.token_id) == 64 * len(pixels) == 64 * (13 if splits else 1)


def test_experts_that_are_stored_with_their_inputs_first(vision_model, tmp_path):
    folder = checkpoints.copy(vision_model("qwen3_vl_moe"), tmp_path / "model")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    turned = {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
    assert turned
    safetensors.torch.save_file(tensors | turned, folder / "model.safetensors")
    with LLM(folder) as llm, LLM(vision_model("qwen3_vl_moe")) as other:
        assert llm.chat(TWO_TURNS, PARAMS)[0].outputs == other.chat(TWO_TURNS, PARAMS)[0].outputs


def test_the_pipeline_type_must_fit_the_files(vision_model, tiny):
    for model, options, words in (
        (tiny, {"pipeline_type": "VLM"}, "is VLM, but the model's files have no vision; use LM or AUTO"),
        (tiny, {"mm_processor_kwargs": {"max_pixels": 1}}, "is for images"),
        (vision_model("gemma3"), {"pipeline_type": "LM_CB"}, "is LM_CB, but the model has vision; use VLM_CB"),
        (vision_model("gemma3"), {"pipeline_type": "VLM_CB", "language_model_only": True}, "images are turned off"),
        (
            vision_model("gemma3"),
            {"mm_processor_kwargs": {"do_pan_and_scan": True}},
            "mm_processor_kwargs must be one of",
        ),
        (vision_model("gemma4"), {"mm_processor_kwargs": {"size": {}}}, "must be one of max_soft_tokens, resample"),
        (vision_model("gemma3"), {"mmproj": "mmproj.gguf"}, "mmproj is for a GGUF model"),
        (vision_model("gemma3"), {"limit_mm_per_prompt": {"video": 1}}, "0 for all but image"),
        (vision_model("gemma3"), {"allowed_media_domains": "example.com"}, "a list of host names"),
        (vision_model("gemma3"), {"allowed_local_media_path": "/no/folder"}, "which is no folder"),
    ):
        with pytest.raises(InvalidInputError, match=words):
            LLM(model, **options)
    with LLM(vision_model("gemma3"), pipeline_type="VLM") as llm:
        assert llm._model.engine.core.scheduler.max_num_seqs == 1
        expected = llm.generate("Hello", PARAMS)[0].outputs
    with LLM(vision_model("gemma3"), pipeline_type="LM", language_model_only=True) as llm:
        assert llm.generate("Hello", PARAMS)[0].outputs == expected
        with pytest.raises(InvalidInputError, match="this model reads only text"):
            llm.chat(TWO_TURNS)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 4}, "lacks the tensor .*, or use `language_model_only`"),
        ({"num_attention_heads": 5}, "must be a multiple of the heads"),
        ({"image_size": 96}, "differs from the model's image_size"),
    ],
)
def test_a_vision_config_that_does_not_fit(vision_model, tmp_path, changes, words):
    config = checkpoints.copy(vision_model("idefics3"), tmp_path / "model") / "config.json"
    checkpoints.edit_json(config, vision_config=json.loads(config.read_text())["vision_config"] | changes)
    with pytest.raises(ModelLoadError, match=words):
        LLM(config.parent)


@pytest.mark.parametrize(
    ("budget", "words"), [(100, "must be one of 70, 140"), (140, "where the model's positions end")]
)
@pytest.mark.parametrize("kind", ["gemma4", "gemma4_unified"])
def test_a_budget_of_tokens_that_gemma4_cannot_take(vision_model, kind, budget, words):
    with pytest.raises(ModelLoadError, match=words):
        LLM(vision_model(kind), mm_processor_kwargs={"max_soft_tokens": budget})


def test_an_adapter_of_the_encoder_is_not_passed_over(vision_model, tmp_path):
    names = [f"model.{part}.layers.0.self_attn.q_proj" for part in ("text_model", "vision_model.encoder")]
    config = json.loads((vision_model("idefics3") / "config.json").read_text())
    with LLM(vision_model("idefics3")) as llm:
        layers = llm._model.engine.backend.adaptable
        query = next(layer.weight.shape for layer in layers if layer.origin.module.endswith("q_proj"))
    tensors = {}
    for name, (outputs, inputs) in zip(names, (query, [config["vision_config"]["hidden_size"]] * 2), strict=True):
        tensors |= {f"{name}.lora_A.weight": torch.ones(2, inputs), f"{name}.lora_B.weight": torch.ones(outputs, 2)}
    safetensors.torch.save_file(tensors, path := tmp_path / "both.safetensors")
    with pytest.raises(ModelLoadError, match=r"vision_model.* cannot be adapted"):
        LLM(vision_model("idefics3"), lora_modules={"both": path})
    LLM(vision_model("idefics3"), lora_modules={"both": path}, language_model_only=True).close()
