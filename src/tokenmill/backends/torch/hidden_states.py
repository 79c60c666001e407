"""Keeps hidden states on the GPU between the passes that make and take them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.ops import HiddenStates
from tokenmill.backends.torch.device import Device
from tokenmill.checkpoint.tensors import Floats


@dataclass(frozen=True)
class DeviceStates:
    """Implements `HiddenStates`. Of NumPy's functions it has only `concatenate`, which leaves the rows here."""

    tensor: Tensor

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, rows: slice, /) -> "DeviceStates":
        return DeviceStates(self.tensor[rows])

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Floats:
        return self.tensor.cpu().numpy()

    def __array_function__(self, function: object, types: object, arguments: Any, keywords: object) -> Any:
        if function is not np.concatenate or keywords:
            return NotImplemented
        [parts] = arguments
        return DeviceStates(torch.cat([part.tensor for part in parts]))


def on_device(device: Device, states: HiddenStates) -> Tensor:
    return states.tensor if isinstance(states, DeviceStates) else device.upload(np.asarray(states))
