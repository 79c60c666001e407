"""Writes checkpoints as OpenVINO IR, with the inputs, states and layer names of optimum-cli's exports.

optimum-intel needs an older transformers than the tests do, so a Llama's graph is built here.
"""

import json
import shutil
import sys
import warnings

import numpy as np
import torch
from transformers import AutoTokenizer

from tests.support.checkpoints import reference_model
from tokenmill.checkpoint.safetensors import read_file

sys.modules["openvino_telemetry"] = None  # or the import reports to Intel
import openvino  # noqa: E402
import openvino.opset13 as ops  # noqa: E402
from openvino.op.util import Variable, VariableInfo  # noqa: E402
from openvino_tokenizers import convert_tokenizer  # noqa: E402

_SIDE, _PATCH = 28, 14


def save_ir(source, folder):
    config, weights = _copy_and_read(source, folder)
    return _save(folder, model=_Llama(config, weights).build())


def save_vision_ir(source, folder):
    """A LLaVA-NeXT, in which an image's shape decides its length. Its encoder is one random convolution."""
    config, weights = _copy_and_read(source, folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace("<repo_name>", "<image>"))
    hidden, random = config["hidden_size"], np.random.default_rng(0)
    grids = {"image_grid_pinpoints": [[_SIDE, 2 * _SIDE], [2 * _SIDE, _SIDE], [2 * _SIDE, 2 * _SIDE]]}
    vision = {"model_type": "llava_next", "text_config": config, "vision_config": {"patch_size": _PATCH}}
    vision |= {"image_token_index": 3, "image_newline": random.normal(0, 0.2, hidden).tolist()}
    sizes = {"size": {"shortest_edge": _SIDE}, "crop_size": {"height": _SIDE, "width": _SIDE}, "patch_size": _PATCH}
    (folder / "config.json").write_text(json.dumps(vision | grids))
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes | grids))

    ids = ops.parameter([-1, -1], np.int64, name="input")
    embedded = ops.gather(ops.constant(weights["model.embed_tokens.weight"]), ids, np.int64(0))
    pixels = ops.parameter([-1, 3, _SIDE, _SIDE], np.float32, name="pixel_values")
    kernel = random.normal(0, 0.05, (hidden, 3, _PATCH, _PATCH)).astype(np.float32)
    patches = ops.convolution(pixels, ops.constant(kernel), [_PATCH] * 2, [0, 0], [0, 0], [1, 1])
    features = ops.transpose(ops.reshape(patches, _integers(0, 0, -1), True), _integers(0, 2, 1))
    return _save(
        folder,
        language_model=_Llama(config, weights, takes_embeddings=True).build(),
        text_embeddings_model=openvino.Model([embedded], [ids]),
        vision_embeddings_model=openvino.Model([features], [pixels]),
    )


def save_encoder_ir(source, folder, kind="AutoModel"):
    """OpenVINO's own conversion of a model that embeds or scores, with the names that optimum-cli gives."""
    _copy_and_read(source, folder)
    names = AutoTokenizer.from_pretrained(source).model_input_names

    class Exported(torch.nn.Module):
        def forward(self, input_ids, attention_mask, token_type_ids=None):
            return self.model(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]

    exported = Exported()
    exported.model = reference_model(source, kind)
    example = {name: torch.tensor([[1, 1, 1], [1, 1, 0]]) * (name != "token_type_ids") for name in names}
    with warnings.catch_warnings(action="ignore"):  # of tracing
        model = openvino.convert_model(exported, example_input=example)
    model.output(0).set_names({"last_hidden_state" if kind == "AutoModel" else "logits"})
    openvino.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
    return folder


def _copy_and_read(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    return config, {tensor.name: tensor.to_float32() for tensor in read_file(source / "model.safetensors")}


def _save(folder, **models):
    for name, model in models.items():
        openvino.save_model(model, folder / f"openvino_{name}.xml", compress_to_fp16=False)
    converted = convert_tokenizer(AutoTokenizer.from_pretrained(folder), with_detokenizer=True)
    for name, model in zip(("tokenizer", "detokenizer"), converted, strict=True):
        openvino.save_model(model, folder / f"openvino_{name}.xml")
    return folder


def _integers(*values):
    return np.array(values, np.int64)


class _Llama:
    def __init__(self, config, weights, takes_embeddings=False):
        self.config, self.weights, self.sinks = config, weights, []
        names = ("input_ids", "attention_mask", "position_ids")
        self.inputs = [ops.parameter([-1, -1], np.int64, name=name) for name in names]
        self.inputs.append(ops.parameter([-1], np.int32, name="beam_idx"))
        if takes_embeddings:
            self.inputs[0] = ops.parameter([-1, -1, config["hidden_size"]], np.float32, name="inputs_embeds")
        self.takes_embeddings = takes_embeddings
        self.prompt, self.mask, self.positions, self.beams = self.inputs

    def build(self):
        embedding = self.weights["model.embed_tokens.weight"]
        self.weights.setdefault("lm_head.weight", embedding.copy())
        x = self.prompt if self.takes_embeddings else ops.gather(ops.constant(embedding), self.prompt, np.int64(0))
        for layer in range(self.config["num_hidden_layers"]):
            name = f"model.layers.{layer}"
            x = ops.add(x, self.attention(self.norm(x, f"{name}.input_layernorm"), layer))
            y = self.norm(x, f"{name}.post_attention_layernorm")
            gate, up = (self.linear(y, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
            x = ops.add(x, self.linear(ops.multiply(ops.swish(gate), up), f"{name}.mlp.down_proj"))
        logits = self.linear(self.norm(x, "model.norm"), "lm_head")
        logits.output(0).set_names({"logits"})
        return openvino.Model([ops.result(logits)], self.sinks, self.inputs)

    def linear(self, x, name):
        weight = ops.constant(self.weights[f"{name}.weight"])
        return ops.matmul(x, weight, False, True, name=f"__module.{name}/ov_ext::linear/MatMul")

    def norm(self, x, name):
        mean = ops.reduce_mean(ops.multiply(x, x), _integers(-1), True)
        scaled = ops.divide(x, ops.sqrt(ops.add(mean, np.float32(self.config["rms_norm_eps"]))))
        return ops.multiply(scaled, self.weights[f"{name}.weight"])

    def attention(self, x, layer):
        name, size = f"model.layers.{layer}.self_attn", self.config["head_dim"]
        heads, swap = self.config["num_attention_heads"], _integers(0, 2, 1, 3)
        assert heads == self.config["num_key_value_heads"]
        query, key, value = (
            ops.transpose(ops.reshape(self.linear(x, f"{name}.{part}_proj"), _integers(0, 0, heads, size), True), swap)
            for part in "qkv"
        )
        key, value = self.remember(self.rotate(key), layer, "key"), self.remember(value, layer, "value")
        mixed = ops.scaled_dot_product_attention(self.rotate(query), key, value, self.causal_mask())
        joined = ops.reshape(ops.transpose(mixed, swap), _integers(0, 0, heads * size), True)
        return self.linear(joined, f"{name}.o_proj")

    def rotate(self, x):
        size = self.config["head_dim"]
        speeds = self.config["rope_parameters"]["rope_theta"] ** -(np.arange(0, size, 2) / size)
        positions = ops.unsqueeze(ops.convert(self.positions, np.float32), _integers(1, 3))
        angles = ops.multiply(positions, np.tile(speeds, 2).astype(np.float32))
        first, second = ops.split(x, np.int64(3), 2).outputs()
        turned = ops.concat([ops.negative(second), first], 3)
        return ops.add(ops.multiply(x, ops.cos(angles)), ops.multiply(turned, ops.sin(angles)))

    def remember(self, new, layer, kind):
        heads, size = self.config["num_key_value_heads"], self.config["head_dim"]
        info = VariableInfo()
        info.data_shape, info.data_type = openvino.PartialShape([-1, heads, -1, size]), openvino.Type.f32
        info.variable_id = f"past_key_values.{layer}.{kind}present.{layer}.{kind}"
        variable = Variable(info)
        batch = ops.gather(ops.shape_of(self.prompt), _integers(0), np.int64(0))
        empty = ops.broadcast(np.float32(0), ops.concat([batch, _integers(heads, 0, size)], 0))
        whole = ops.concat([ops.gather(ops.read_value(empty, variable), self.beams, np.int64(0)), new], 2)
        self.sinks.append(ops.assign(whole, variable))
        return whole

    def causal_mask(self):
        places = ops.subtract(ops.cumsum(self.mask, np.int64(1)), np.int64(1))
        is_later = ops.greater(ops.unsqueeze(places, _integers(1, 2)), ops.unsqueeze(self.positions, _integers(1, 3)))
        return ops.select(is_later, np.float32(-1e30), np.float32(0))
