"""Writes GGUF files with the gguf package, from a checkpoint folder or from another file."""

import json

import gguf
import numpy as np
import safetensors.torch

Type = gguf.GGMLQuantizationType
# Where each block keeps its f16 factors.
FACTOR_OFFSETS = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "Q2_K": [80, 82]}
FACTOR_OFFSETS |= {"Q3_K": [108], "IQ1_M": []}


def random_blocks(rng, kind, rows, columns, scale=1e-3):
    """Every code and every scale occurs, including the extremes."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (rows * columns // weights, size), np.uint8)
    for offset in FACTOR_OFFSETS.get(kind, [0]):
        blocks[:, offset : offset + 2] = (scale * rng.standard_normal((len(blocks), 1))).astype("f2").view(np.uint8)
    if kind == "IQ1_M":  # its factor is spread over four words, and this keeps it small and finite
        blocks[:, -1] &= 0x9F
    return blocks.reshape(rows, -1)


def add_vocabulary(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if index in special else 1 for index in range(len(tokens))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def write_gguf(folder, path, kind="F32", edit=lambda writer: None, **writer_options):
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama", **writer_options)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    add_vocabulary(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["head_dim"] // 2
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # GGUF keeps dimensions i and i + half side by side
            heads = values.reshape(-1, 2 * half, *values.shape[1:])
            values = np.stack([heads[:, :half], heads[:, half:]], 2).reshape(values.shape)
        stored_type = Type[kind] if values.ndim == 2 else Type.F32
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), gguf.quantize(values, stored_type), raw_dtype=stored_type
        )
    edit(writer)
    finish(writer)
    return path


def rewrite(source, path, edit=lambda keys, tensors: None):
    """A copy in F32, whose metadata and tensors may be edited as two dicts."""
    reader = gguf.GGUFReader(source)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    tensors = {tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in reader.tensors}
    edit(keys, tensors)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
