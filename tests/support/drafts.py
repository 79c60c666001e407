"""Speculation under the tests' control, and checkpoints with an MTP head."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json
from tokenmill.engine.speculation.acceptance_rates import RatedProposer
from tokenmill.engine.speculation.pacing import Decision


def speculator_of(llm):
    return llm._model.engine.core.runner.speculator


def draft_when(llm, wants_to):
    """The last proposer drafts all that it can, or nothing. Otherwise the lengths would depend on the clock."""

    def choose(offers):
        is_wanted = wants_to()
        lengths = [len(chances) * is_wanted for chances in offers[-1].chances]
        return Decision(len(offers) - 1, lengths, [True] * len(offers))

    speculator = speculator_of(llm)
    speculator.pacer.choose, speculator.pacer.least_chance = choose, lambda _: 0.01


def always_draft(llm, *_):
    if speculator_of(llm):
        draft_when(llm, lambda: True)


def steady_clock(llm, *_, row_cost=0.01):
    """The pacer decides as it does for users, but on a make-believe machine."""
    pacer = speculator_of(llm).pacer
    record = pacer.record_step
    pacer.record_step = lambda timing, _: record(timing._replace(seconds=1 + row_cost * timing.rows), 0)


class ScriptedProposer(RatedProposer):
    def __init__(self, llm, guess):
        always_draft(llm)
        super().__init__(speculator_of(llm).proposers[-1].max_tokens)
        speculator_of(llm).proposers[-1], self._guess = self, guess

    def propose(self, step, lengths):
        return {choice: self._guess(choice, length)[:length] for choice, length in lengths.items()}


def record_drafts(llm, pace=always_draft):
    """Each draft of the last proposer, with the tokens that it follows."""
    pace(llm)
    proposer, recorded = speculator_of(llm).proposers[-1], []
    propose = proposer.propose

    def recording(step, lengths):
        drafts = propose(step, lengths)
        recorded.extend((list(choice.tokens), draft) for choice, draft in drafts.items() if draft)
        return drafts

    proposer.propose = recording
    return recorded


def add_mtp_head(folder, like_layer=3):
    """Random weights, at the shapes of one of the model's full-attention layers."""
    torch.manual_seed(1)
    tensors = load_file(folder / "model.safetensors")
    prefix = next(name for name in tensors if f"layers.{like_layer}." in name).partition("layers.")[0]
    layer, embedding = f"{prefix}layers.{like_layer}.", tensors[f"{prefix}embed_tokens.weight"]
    width = embedding.shape[1]
    shapes = {
        name.replace(layer, "layers.0."): values.shape for name, values in tensors.items() if name.startswith(layer)
    }
    if mixer := [name for name in tensors if "hyper_connection_mixer" in name]:
        shapes |= {name.removeprefix(prefix): tensors[name].shape for name in mixer}
        shapes |= {"fc_embedding.weight": (width, width), "fc_hidden.weight": (width, width)}
        shapes["pre_fc_norm_embedding.weight"] = (width,)
        shapes["pre_fc_norm_hidden.weight"] = shapes["hyper_connection_mixer.hc_norm.weight"]
    else:
        shapes |= {f"{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes["fc.weight"] = (width, 2 * width)
    tensors |= {f"mtp.{name}": (0.2 * torch.randn(shape)).to(embedding.dtype) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def add_deepseek_mtp_head(folder):
    """Random weights, in a layer after the last."""
    torch.manual_seed(1)
    tensors, depth = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    depth, norm = depth["num_hidden_layers"], tensors["model.norm.weight"]
    last = f"model.layers.{depth - 1}."
    shapes = {name.removeprefix(last): values.shape for name, values in tensors.items() if name.startswith(last)}
    shapes |= {f"{name}.weight": norm.shape for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj.weight"] = (len(norm), 2 * len(norm))
    for name, shape in shapes.items():
        tensors[f"model.layers.{depth}.{name}"] = (0.2 * torch.randn(shape)).to(norm.dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return folder
