"""Runs jobs together, on the continuous batching pipeline."""

from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from tokenmill.openvino.messages import Cancel, Command, Count, Counted, Output, Progress, Start
from tokenmill.openvino.worker.faults import failure
from tokenmill.openvino.worker.inputs import GenerationConfigs, length_mismatch, pixels


class BatchingWorker:
    def __init__(self, pipeline: Any, connection: Connection) -> None:
        self._pipeline, self._connection = pipeline, connection
        self._configs = GenerationConfigs(pipeline.get_tokenizer())
        self._handles: dict[int, Any] = {}
        self._beam_jobs: set[int] = set()
        self._vlm_jobs: dict[int, Start] = {}
        self._counts: dict[int, Any] = {}

    def serve(self) -> None:
        while True:
            while self._connection.poll() or not self._pipeline.has_non_finished_requests():
                self._handle(self._connection.recv())
            self._pipeline.step()
            while self._counts:
                job, handle = self._counts.popitem()
                self._connection.send(Counted(job, _prompt_length(handle)))
            outputs = [output for job in list(self._handles) if (output := self._read(job))]
            self._connection.send(Progress(outputs, self._pipeline.get_metrics().cache_usage / 100))

    def _handle(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self._beam_jobs.discard(command.job)
            self._vlm_jobs.pop(command.job, None)
            if handle := self._handles.pop(command.job, None):
                handle.cancel()
            return
        try:
            self._add(command)
        except Exception as error:
            self._connection.send(failure(self._connection, command, error))

    def _add(self, command: Start | Count) -> None:
        job, config = command.job, self._configs.of(command)
        if isinstance(command, Count):
            self._counts[job] = self._pipeline.add_request(
                job, command.vlm_prompt.text, pixels(command.vlm_prompt), config
            )
            self._counts[job].cancel()  # the next step drops it without running it, and only then is its length known
            return
        if vlm_prompt := command.vlm_prompt:
            self._handles[job] = self._pipeline.add_request(job, vlm_prompt.text, pixels(vlm_prompt), config)
            self._vlm_jobs[job] = command
        else:
            prompt = openvino.Tensor(np.array([command.prompt], np.int64))
            self._handles[job] = self._pipeline.add_request(job, prompt, config)
        if config.is_beam_search():
            self._beam_jobs.add(job)

    def _read(self, job: int) -> Output | None:
        handle = self._handles[job]
        is_last = handle.get_status() != genai.GenerationStatus.RUNNING
        sequences = []
        while handle.can_read():
            sequences += handle.read().values()
        logprobs = []
        if job in self._beam_jobs:
            tokens = [sequence.generated_ids for sequence in sorted(sequences, key=lambda sequence: -sequence.score)]
        else:
            tokens = [[token for sequence in sequences for token in sequence.generated_ids]]
            logprobs = [logprob for sequence in sequences for logprob in sequence.generated_log_probs]
        if is_last:
            del self._handles[job]
            start = self._vlm_jobs.pop(job, None)
            if start and any(tokens) and (notice := length_mismatch(start, _prompt_length(handle))):
                self._connection.send(notice)
        return Output(job, tokens, is_last, logprobs=logprobs) if is_last or any(tokens) else None


def _prompt_length(handle: Any) -> int:
    return int(handle.get_perf_metrics().get_num_input_tokens())
