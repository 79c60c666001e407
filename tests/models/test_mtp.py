"""The MTP head against its definition, written in torch over transformers' decoder layer."""

import random
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support.checkpoints import copy, edit_json, reference_model
from tests.support.drafts import add_mtp_head, record_drafts, speculator_of
from tests.support.families import save_family
from tokenmill import LLM, SamplingParams

LIKE = 3


class ReferenceHead:
    """Position i reads token i + 1 and hidden state i. A drafted token is read beside the head's own last state."""

    def __init__(self, folder, scratch):
        self.model = reference_model(folder)
        # As a layer of a checkpoint, its experts are read as transformers reads any others.
        tensors = load_file(copy(folder, scratch) / "model.safetensors")
        head = {name.removeprefix("mtp."): values for name, values in tensors.items() if name.startswith("mtp.")}
        for name in tensors:
            if f"layers.{LIKE}." in name:
                tensors[name] = head["layers.0." + name.partition(f"layers.{LIKE}.")[2]].clone()
        save_file(tensors, scratch / "model.safetensors", {"format": "pt"})
        self.layer = reference_model(scratch).model.layers[LIKE]
        self.weights = {name: values.float() for name, values in head.items()}

    def norm(self, name, x):
        norm = deepcopy(self.model.model.norm)
        norm.weight.copy_(self.weights[f"{name}.weight"])
        return norm(x)

    @torch.no_grad()
    def logits(self, tokens, draft):
        body, rows = self.model.model, []
        hidden, following = body(torch.tensor([tokens[:-1]])).last_hidden_state, tokens[1:]
        for token in draft:
            embedded = self.norm("pre_fc_norm_embedding", body.embed_tokens(torch.tensor([following])))
            x = torch.cat([embedded, self.norm("pre_fc_norm_hidden", hidden)], -1) @ self.weights["fc.weight"].T
            positions = torch.arange(len(following))[None]
            axes = positions.expand(3, 1, -1) if body.config.model_type.startswith("qwen3_5") else positions
            mask = torch.full((1, 1, len(following), len(following)), -torch.inf).triu(1)
            x = self.layer(x, position_embeddings=body.rotary_emb(x, axes), attention_mask=mask)
            last = self.norm("norm", x)[:, -1:]
            rows.append(self.model.lm_head(last)[0, 0].numpy())
            hidden, following = torch.cat([hidden, last], 1), [*following, token]
        return rows


class Qwen4ReferenceHead:
    """transformers has this head itself. It reads and passes on the residual streams before their last mix."""

    def __init__(self, folder):
        edit_json(folder / "config.json", num_mtp_layers=1, mtp_layer_types=["full_attention"])
        self.model = reference_model(folder)
        self.head = MtpModel.from_pretrained(self.model).float().eval()
        self.streams = []
        for mixer in (self.model.model.hyper_connection_mixer, self.head.layers[0].hyper_connection_mixer):
            mixer.register_forward_pre_hook(lambda _, inputs: self.streams.append(inputs[0]))

    @torch.no_grad()
    def logits(self, tokens, draft):
        body, rows = self.model.model, []
        body(torch.tensor([tokens[:-1]]))
        hidden, following = self.streams.pop(), tokens[1:]
        for token in draft:
            embedded, positions = body.embed_tokens(torch.tensor([following])), torch.arange(len(following))[None]
            masks = self.head.create_masks_for_mtp_layer(0, embedded, None, positions)
            angles = body.rotary_emb(embedded, positions.expand(3, 1, -1))
            mixed = self.head.layers[0](embedded, hidden, angles, position_ids=positions, cache=None, **masks)
            rows.append(self.model.lm_head(mixed)[0, -1].numpy())
            hidden, following = torch.cat([hidden, self.streams.pop()[:, -1:]], 1), [*following, token]
        return rows


def move_head_after_last_layer(folder, depth):
    """As DeepSeek and GLM publish theirs."""
    names = {"layers.0": "", "fc": "eh_proj.", "norm": "shared_head.norm."}
    names |= {"pre_fc_norm_embedding": "enorm.", "pre_fc_norm_hidden": "hnorm."}
    tensors = load_file(folder / "model.safetensors")
    for old, new in names.items():
        tensors = {
            name.replace(f"mtp.{old}.", f"model.layers.{depth}.{new}"): values for name, values in tensors.items()
        }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_moe", "glm4_moe", "glm4_moe_lite"])
def test_the_head_matches_its_definition(tmp_path, family):
    changes = {"mlp_layer_types": None} if family == "glm4_moe_lite" else {}
    if family == "qwen4_moe":  # transformers makes the head's layer like the last
        changes = {"layer_types": ["linear_attention", "full_attention", "linear_attention"] + ["full_attention"] * 2}
    folder = add_mtp_head(save_family(tmp_path / "model", family, num_hidden_layers=5, **changes))
    reference = Qwen4ReferenceHead(folder) if family == "qwen4_moe" else ReferenceHead(folder, tmp_path / "scratch")
    if family.startswith("glm"):
        folder = copy(folder, tmp_path / "published")
        move_head_after_last_layer(folder, depth=5)
    config = {"method": "mtp", "num_speculative_tokens": 3}
    with LLM(folder, speculative_config=config, kv_cache_dtype="f32", max_num_batched_tokens=29) as llm:
        drafts, head, logits = record_drafts(llm), speculator_of(llm).proposers[-1]._backend, []
        sample = head.sample
        head.sample = lambda draws: logits.extend(head.logits().copy()) or sample(draws)
        prompt = {"prompt_token_ids": random.Random(0).choices(range(3, 1000), k=70)}
        results = [llm.generate(prompt, SamplingParams(seed=seed, max_tokens=6, ignore_eos=True))[0] for seed in (1, 2)]
    assert [result.num_cached_tokens for result in results] == [0, 64 if family.startswith("glm") else 48]

    expected = [row for tokens, draft in drafts for row in reference.logits(tokens, draft)]
    assert len(expected) > 12
    assert np.abs(np.array(logits) - np.array(expected)).max() < 2e-3
