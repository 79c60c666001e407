"""Runs jobs together, on the continuous batching pipeline."""

from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from tokenmill.engine.openvino.messages import Cancel, Command, Output, Progress
from tokenmill.engine.openvino.worker.configs import Configs
from tokenmill.engine.openvino.worker.faults import explain


class Batching:
    def __init__(self, pipeline: Any, connection: Connection) -> None:
        self._pipeline, self._connection = pipeline, connection
        self._configs = Configs(pipeline.get_tokenizer())
        self._handles: dict[int, Any] = {}
        self._searches: set[int] = set()

    def serve(self) -> None:
        while True:
            while self._connection.poll() or not self._pipeline.has_non_finished_requests():
                self._obey(self._connection.recv())
            self._pipeline.step()
            outputs = [output for job in list(self._handles) if (output := self._read(job))]
            self._connection.send(Progress(outputs, self._pipeline.get_metrics().cache_usage / 100))

    def _obey(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self._searches.discard(command.job)
            if handle := self._handles.pop(command.job, None):
                handle.cancel()
            return
        try:
            prompt = openvino.Tensor(np.array([command.prompt], np.int64))
            config = self._configs.of(command)
            self._handles[command.job] = self._pipeline.add_request(command.job, prompt, config)
            if config.is_beam_search():
                self._searches.add(command.job)
        except Exception as error:
            self._connection.send(Progress([Output(command.job, [], fault=f"OpenVINO failed: {explain(error)}")]))

    def _read(self, job: int) -> Output | None:
        handle = self._handles[job]
        is_last = handle.get_status() != genai.GenerationStatus.RUNNING
        sequences = []
        while handle.can_read():
            sequences += handle.read().values()
        logprobs = []
        if job in self._searches:
            tokens = [own.generated_ids for own in sorted(sequences, key=lambda own: -own.score)]
        else:
            tokens = [[token for own in sequences for token in own.generated_ids]]
            logprobs = [logprob for own in sequences for logprob in own.generated_log_probs]
        if is_last:
            del self._handles[job]
        return Output(job, tokens, is_last, logprobs=logprobs) if is_last or any(tokens) else None
