"""Runs one job at a time, on the stateful pipeline."""

from collections.abc import Callable
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from tokenmill.openvino.messages import Cancel, Command, Count, Counted, Output, Progress, Report, Start, VlmPrompt
from tokenmill.openvino.worker.faults import failure
from tokenmill.openvino.worker.inputs import GenerationConfigs, length_mismatch, pixels

_open_adapter = lru_cache(maxsize=8)(genai.Adapter)


class StatefulWorker:
    def __init__(self, pipeline: Any, connection: Connection, *, is_adaptable: bool) -> None:
        self._pipeline, self._connection, self._is_adaptable = pipeline, connection, is_adaptable
        self._configs = GenerationConfigs(pipeline.get_tokenizer())
        self._jobs: dict[int, Start | Count] = {}  # the first is the one that runs

    def serve(self) -> None:
        while True:
            while self._connection.poll() or not self._jobs:
                self._handle(self._connection.recv())
            command = next(iter(self._jobs.values()))
            try:
                last = self._run(command)
            except Exception as error:  # each job starts from an empty state, so the next is not harmed
                last = failure(self._connection, command, error)
            self._jobs.pop(command.job, None)
            self._connection.send(last)

    def _handle(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self._jobs.pop(command.job, None)
        else:
            self._jobs[command.job] = command

    def _run(self, command: Start | Count) -> Report:
        if isinstance(command, Count):
            return Counted(command.job, self._run_vlm(command.vlm_prompt, self._configs.of(command), None))
        return Progress([Output(command.job, self._generate(command), is_last=True)])

    def _run_vlm(self, vlm_prompt: VlmPrompt, config: Any, streamer: "_Streamer | None") -> int:
        """Runs a vision prompt and returns its length. Only the streamer gets the answer's tokens."""
        self._pipeline.finish_chat()  # a job that failed leaves its prompt behind
        result = self._pipeline.generate(vlm_prompt.text, pixels(vlm_prompt), config, streamer)
        return int(result.perf_metrics.get_num_input_tokens())

    def _generate(self, start: Start) -> list[list[int]]:
        """Runs a job, and returns the tokens that have not been sent yet."""
        sent = 0

        def send(tokens: list[int]) -> bool:
            nonlocal sent
            sent += len(tokens)
            self._connection.send(Progress([Output(start.job, [tokens])]))
            while self._connection.poll():
                self._handle(self._connection.recv())
            return start.job in self._jobs

        config = self._configs.of(start)
        if start.vlm_prompt:
            if notice := length_mismatch(start, self._run_vlm(start.vlm_prompt, config, _Streamer(send))):
                self._connection.send(notice)
            return []
        if self._is_adaptable:
            config.adapters = genai.AdapterConfig([(_open_adapter(start.adapter), 1.0)] if start.adapter else [])
        prompt = openvino.Tensor(np.array([start.prompt], np.int64))
        inputs = genai.TokenizedInputs(prompt, openvino.Tensor(np.ones_like(prompt.data)))
        streamer = None if config.is_beam_search() else _Streamer(send)
        return [tokens[sent:] for tokens in self._pipeline.generate(inputs, config, streamer).tokens]


class _Streamer(genai.StreamerBase):  # type: ignore[misc]
    def __init__(self, send: Callable[[list[int]], bool]) -> None:
        """Takes a function that gets the new tokens and returns whether to go on."""
        super().__init__()
        self._send = send

    def write(self, tokens: int | list[int]) -> Any:
        goes_on = self._send([tokens] if isinstance(tokens, int) else tokens)
        return genai.StreamingStatus.RUNNING if goes_on else genai.StreamingStatus.CANCEL

    def end(self) -> None:
        pass
