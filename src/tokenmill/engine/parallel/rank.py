"""Implements one rank, which loads its shard of the model and does what the engine's process asks, in order."""

import logging
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from logging.handlers import BufferingHandler
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from tokenmill.backends.backend import EncoderChunk, Footprint
from tokenmill.backends.opening import open_backend, require_device
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.model_set import ModelSet, open_draft
from tokenmill.engine.parallel.communication import Address, PipelineParallelGroup, TensorParallelGroup, host_rendezvous
from tokenmill.engine.parallel.shard import Shard
from tokenmill.engine.parallel.worker_group import RankConfig
from tokenmill.errors import TokenmillError
from tokenmill.models.pipeline_split import cut_stage, plan_stages
from tokenmill.models.tensor_split import TensorSplit
from tokenmill.options import Options
from tokenmill.resources import peak_memory, pin_to_share, schedule_as_batch, share_of_cores
from tokenmill.tracebacks import as_remote_error


class Rank:
    def __init__(self, host: str) -> None:
        """Makes a rank that listens only at `host`."""
        self._host = host
        self._warnings = BufferingHandler(capacity=1000)
        logging.getLogger("tokenmill").handlers = [self._warnings]
        logging.getLogger("tokenmill").propagate = False

    def handle(self, method: str, arguments: Sequence[Any]) -> object:
        """Returns a method's result, or its error in a form that the other process can raise."""
        try:
            return attrgetter(method)(self)(*arguments)
        except (TokenmillError, MemoryError) as error:
            return error
        except Exception as error:
            return as_remote_error(error)

    def machine(self) -> str:
        return socket.gethostname()

    def host_rendezvous(self) -> Address:
        self._rendezvous, address = host_rendezvous(self._host)  # the store serves only while it is referenced
        return address

    def open(self, config: RankConfig, rendezvous: Address) -> Footprint:
        options = self._claim_resources(config)
        tp_size, pp_size = options.tensor_parallel_size, options.pipeline_parallel_size
        stage, place = divmod(config.rank, tp_size)
        tensor_group = TensorParallelGroup(rendezvous, f"stage {stage}", self._host, place, tp_size)
        pipeline = PipelineParallelGroup(rendezvous, f"place {place}", self._host, stage, pp_size)
        checkpoint = open_checkpoint(config.model, options)
        self._models = ModelSet.build(checkpoint, open_draft(options), options, has_vision=config.has_vision)
        self._warnings.flush()  # the engine's process has given these itself
        whole = self._models.model
        split = TensorSplit(whole, tensor_group)
        shard = cut_stage(split.model, plan_stages(whole, pipeline.size)[stage])
        self.model = Shard(open_backend(shard, options, split.model if pipeline.size > 1 else None), shard, pipeline)
        self.model.map_layers(whole, split.cuts)
        footprint = self.model.backend.footprint
        sharers = config.workers_per_node if options.device == "cpu" else 1
        return replace(footprint, free_bytes=footprint.free_bytes // sharers)

    def open_drafter(self, options: Options) -> Footprint:
        drafter = self._models.drafter
        assert drafter
        self.drafter = Shard(self.model.backend.companion(drafter, replace(options, threads=self._threads)), drafter)
        return self.drafter.backend.footprint

    def open_encoder(self, max_length: int, options: Options) -> tuple[int, int]:
        assert self._models.tower
        self._stages = self._models.tower.stages
        self.encoder = self.model.backend.encoder(self._stages, max_length, options)
        return self.encoder.max_rows, self.encoder.nbytes

    def encode(self, stage: int, chunk: EncoderChunk) -> Floats:
        return np.asarray(self.encoder.run(self._stages[stage], chunk))

    def take_warnings(self) -> list[str]:
        messages = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        return messages

    def peak_memory(self) -> int:
        return peak_memory()

    def _claim_resources(self, config: RankConfig) -> Options:
        """Takes this rank's share of the machine, before any thread starts that would not inherit it."""
        options, local_rank, count = config.options, config.local_rank, config.workers_per_node
        with suppress(OSError):  # another machine may lack the folder, which matters only to relative paths
            os.chdir(config.folder)
        require_device(options)
        torch.set_num_threads(1)
        if options.device == "cpu":
            options = replace(options, threads=options.threads or share_of_cores(count, config.max_threads))
            pin_to_share(local_rank, count)
            schedule_as_batch()  # or gloo's thread would preempt the one whose lock it needs, and then spin
        elif torch.cuda.is_available():
            torch.cuda.set_device(local_rank % torch.cuda.device_count())  # Ray shows each rank only its own GPU
        self._threads = options.threads
        return options
