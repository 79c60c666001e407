"""Rewrites adapters for OpenVINO, which reads no PEFT config and passes over tensors that it cannot place."""

import json
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenmill.checkpoint.adapter import LowRank, StoredAdapter
from tokenmill.checkpoint.openvino import read_linear_shapes
from tokenmill.errors import ModelLoadError


class AdapterFile:
    """Holds an adapter as a temporary file, with its scales multiplied in. The file goes with the last reference."""

    def __init__(self, updates: Mapping[str, LowRank], alpha: float = 1) -> None:
        tensors = {}
        for module, (lora_a, lora_b, scale, _) in updates.items():
            tensors[f"base_model.model.{module}.lora_A.weight"] = lora_a.to_float32()
            tensors[f"base_model.model.{module}.lora_B.weight"] = lora_b.to_float32() * (scale * alpha)
        entries, end = {}, 0
        for name, values in tensors.items():
            entries[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [end, end := end + values.nbytes]}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        try:
            with tempfile.NamedTemporaryFile(prefix="tokenmill-", suffix=".safetensors", delete=False) as file:
                self.path = file.name
                weakref.finalize(self, Path(file.name).unlink, missing_ok=True)
                file.write(len(header).to_bytes(8, "little") + header)
                file.writelines(values.tobytes() for values in tensors.values())
        except OSError as error:
            raise ModelLoadError(f"an adapter cannot be written for OpenVINO ({error}); check TMPDIR") from None


class AdaptableLayers:
    """Knows which layers can be adapted.

    OpenVINO makes room when it compiles, so those are the layers of the adapters given at load.
    """

    def __init__(self, folder: Path, adapters: Sequence[StoredAdapter]) -> None:
        self._shapes = read_linear_shapes(folder) if adapters else {}
        for adapter in adapters:
            self._check(adapter)
        updates = (entry for adapter in adapters for entry in adapter.updates.items())
        widest = dict(sorted(updates, key=lambda entry: entry[1].lora_a.shape[0]))
        self._modules = set(widest)
        self.prototype = AdapterFile(widest) if widest else None

    def fit(self, adapter: StoredAdapter) -> AdapterFile:
        if unprepared := adapter.updates.keys() - self._modules:
            raise ModelLoadError(
                f"{adapter.path} changes {min(unprepared)}, and OpenVINO can adapt only layers that an adapter "
                "changed at the start; give this one to `lora_modules`"
            )
        self._check(adapter)
        return AdapterFile(adapter.updates, adapter.alpha)

    def _check(self, adapter: StoredAdapter) -> None:
        if adapter.initialization:
            raise ModelLoadError(
                f"{adapter.path}: init_lora_weights is {adapter.initialization}, which is not supported with "
                "OpenVINO IR; merge the adapter"
            )
        for saved in (adapter.base_weights | adapter.rescaled_modules).values():
            raise ModelLoadError(f"{adapter.path}: {saved.name} is not supported with OpenVINO IR; merge the adapter")
        for module, (lora_a, lora_b, *_) in adapter.updates.items():
            if module.endswith(("embed_tokens", "wte")):
                raise ModelLoadError(
                    f"{adapter.path}: {lora_a.name} updates the embedding, which is not supported with OpenVINO IR; "
                    "merge the adapter"
                )
            shapes = [shape for name, shape in self._shapes.items() if module in name]  # as genai matches them
            if shapes != [(lora_b.shape[0], lora_a.shape[1])]:
                raise ModelLoadError(
                    f"{adapter.path}: {lora_a.name} fits no single layer of this model; "
                    "check that the adapter was made for it, or merge the two before the export"
                )
