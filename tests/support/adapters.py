"""Random adapters that peft makes and saves."""

import re
import warnings

import peft
import torch

from tests.support.checkpoints import reference_model


def save_adapter(model, folder, seed=0, spread=0.1, **config):
    """Returns peft's model, as the reference."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # of tied heads, and of the layout of GPT-2's matrices
        settings = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | config)
        adapted = peft.get_peft_model(reference_model(model), settings).eval()
        for name, values in adapted.named_parameters():
            if re.search(r"lora_(embedding_)?[AB]", name) and settings.init_lora_weights is True:
                values.data.normal_(0, spread)
            elif values.requires_grad:  # as if trained, from where it started
                values.data += spread * torch.randn_like(values)
        adapted.save_pretrained(folder)
    return adapted
