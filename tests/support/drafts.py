"""Speculation under the tests' control, and checkpoints with an MTP head."""

import torch
from safetensors.torch import load_file, save_file

from tokenmill.engine.speculation.proposer import Proposer


def speculator_of(llm):
    return llm._model.engine.core.runner.speculator


def always_draft(llm, *_):
    """Otherwise the lengths of drafts would depend on the clock."""
    speculator_of(llm).pacer.lengths = lambda choices, ceiling, *_: [ceiling] * len(choices)


class ScriptedProposer(Proposer):
    def __init__(self, llm, guess):
        always_draft(llm)
        speculator_of(llm).proposer, self._guess = self, guess

    def propose(self, step, lengths):
        return {choice: self._guess(choice, length)[:length] for choice, length in lengths.items()}


def record_drafts(llm):
    """Each draft, with the tokens that it follows."""
    always_draft(llm)
    proposer, recorded = speculator_of(llm).proposer, []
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
    layer, norm = f"{prefix}layers.{like_layer}.", tensors[f"{prefix}norm.weight"]
    shapes = {name.replace(layer, "layers.0."): own.shape for name, own in tensors.items() if name.startswith(layer)}
    shapes |= {f"{name}.weight": norm.shape for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = (len(norm), 2 * len(norm))
    tensors |= {f"mtp.{name}": (0.2 * torch.randn(shape)).to(norm.dtype) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
