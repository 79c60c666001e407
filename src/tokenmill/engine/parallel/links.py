"""What passes between ranks, through torch.distributed: gloo on CPUs, and NCCL within a layer on GPUs."""

import socket
from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed

from tokenmill.checkpoint.tensors import Floats

dist: Any = torch.distributed  # its classes exist only at run time
_MEETING_TIMEOUT = timedelta(minutes=2)
_TIMEOUT = timedelta(hours=1)  # a rank may load for far longer than another, and one that dies is noticed at once


class Address(NamedTuple):
    host: str
    port: int


def host_meeting(host: str) -> tuple[object, Address]:
    """Where ranks find each other, for as long as it is kept. Left to itself, it would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
    address = Address(host, listener.getsockname()[1])
    return dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach()), address


class _Group:
    def __init__(self, meeting: Address, name: str, host: str, place: int, size: int) -> None:
        self.place, self.size = place, size
        self._store = dist.PrefixStore(name, dist.TCPStore(*meeting, timeout=_MEETING_TIMEOUT))
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._threads, options._timeout = 1, _TIMEOUT
        self._gloo = dist.ProcessGroupGloo(self._store, place, size, options)


class TensorTeam(_Group):
    """The ranks of one stage."""

    def add(self, x: Any, out: Any) -> None:
        x, out = torch.as_tensor(x), torch.as_tensor(out)
        if x.is_cuda:
            self._nccl.allreduce([out.copy_(x)]).wait()
            return
        # In the ranks' order. An all-reduce's order depends on where a row lies in its batch.
        first, second, *others = self._gather(x.contiguous())
        torch.add(first, second, out=out)
        for other in others:
            out += other

    def join(self, widths: Sequence[int], x: Any, out: Any) -> None:
        x, out = torch.as_tensor(x), torch.as_tensor(out)
        parts = self._gather(torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])))
        for columns, part in zip(out.split(widths, dim=1), parts, strict=True):
            columns.copy_(part[:, : columns.shape[1]])

    @cached_property
    def _nccl(self) -> Any:
        return dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self._store), self.place, self.size, _TIMEOUT)

    def _gather(self, x: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        (self._nccl if x.is_cuda else self._gloo).allgather([parts], [x]).wait()
        return parts


class Pipeline(_Group):
    """One rank of each stage."""

    _sending: Any = None

    def receive(self, rows: int, width: int) -> Floats:
        received = np.empty((rows, width), np.float32)
        self._gloo.recv([torch.from_numpy(received)], self.place - 1, 0).wait()
        return received

    def send(self, rows: Floats) -> None:
        """It waits for the rows before these, so that the next step can start while they travel."""
        if self._sending:
            self._sending.wait()
        self._sending = self._gloo.send([torch.from_numpy(rows)], self.place + 1, 0)
