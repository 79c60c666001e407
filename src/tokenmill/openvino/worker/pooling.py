"""Compiles a model that embeds or scores, and runs its inputs until the engine's end of the socket closes."""

from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.checkpoint.openvino import IR_FILES
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.child import run_as_child
from tokenmill.errors import ModelLoadError
from tokenmill.openvino.messages import Compiled, Ended, PoolingInput, PoolingSetup
from tokenmill.openvino.worker.faults import explain
from tokenmill.openvino.worker.runtime import UNMAPPED, import_openvino, require_device

_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


class _Model:
    def __init__(self, setup: PoolingSetup) -> None:
        openvino, model = import_openvino(), setup.model
        require_device(model.device)
        core = openvino.Core()
        core.set_property(UNMAPPED)
        graph = core.read_model(Path(model.folder, IR_FILES[0]))
        self._inputs = {
            name: port.get_element_type().to_dtype()
            for port in graph.inputs
            for name in port.get_names() & set(_INPUT_NAMES)
        }
        rank, task = (2, "text-classification") if setup.gives_logits else (3, "feature-extraction")
        outputs = [
            index
            for index, port in enumerate(graph.outputs)
            if len(port.get_partial_shape()) == rank and ("logits" in port.get_names()) == setup.gives_logits
        ]
        if len(self._inputs) < len(graph.inputs) or not outputs:
            raise ModelLoadError(f"its inputs and outputs do not suit this task; export it with --task {task}")
        self._output = outputs[0]
        self._queue = openvino.AsyncInferQueue(core.compile_model(graph, model.device, model.properties))
        width = self.run([PoolingInput([0], [0])]).shape[1]
        self.compiled = Compiled(openvino.__version__.partition("-")[0], width, len(self._queue))

    def run(self, inputs: Sequence[PoolingInput]) -> Floats:
        """Returns the inputs' rows of logits or of hidden states, one after another."""
        results: dict[int, Floats] = {}

        def keep(request: Any, index: int) -> None:
            values = request.get_output_tensor(self._output).data
            results[index] = values.reshape(-1, values.shape[-1]).astype(np.float32)

        self._queue.set_callback(keep)
        for index, (ids, types) in enumerate(inputs):
            values = dict(zip(_INPUT_NAMES, (ids, [1] * len(ids), types, range(len(ids))), strict=True))
            self._queue.start_async(
                {name: np.array([values[name]], dtype) for name, dtype in self._inputs.items()}, index
            )
        self._queue.wait_all()
        return np.concatenate([results[index] for index in range(len(inputs))])


def main(connection: Connection) -> None:
    setup: PoolingSetup = connection.recv()
    failure = f"OpenVINO cannot load {setup.model.folder}"
    try:
        model = _Model(setup)
        connection.send(model.compiled)
        failure = "OpenVINO failed"
        while True:
            connection.send(model.run(connection.recv()))
    except Exception as error:
        connection.send(Ended(f"{failure}: {explain(error)}"))


if __name__ == "__main__":
    run_as_child(main)
