"""Passes tensors between ranks through torch.distributed: gloo on CPUs, and NCCL within a layer on GPUs."""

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
_RENDEZVOUS_TIMEOUT = timedelta(minutes=2)
_TIMEOUT = timedelta(hours=1)  # a rank may load for far longer than another, and one that dies is noticed at once


class Address(NamedTuple):
    host: str
    port: int


def host_rendezvous(host: str) -> tuple[object, Address]:
    """Starts the store through which ranks find each other.

    It is given a socket, or it would listen on every interface.
    """
    listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
    address = Address(host, listener.getsockname()[1])
    return dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach()), address


class _Group:
    def __init__(self, rendezvous: Address, name: str, host: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._store = dist.PrefixStore(name, dist.TCPStore(*rendezvous, timeout=_RENDEZVOUS_TIMEOUT))
        # No public call binds gloo to one address or sets its threads, so pyproject.toml bounds the version of torch.
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._threads, options._timeout = 1, _TIMEOUT
        self._gloo = dist.ProcessGroupGloo(self._store, rank, size, options)


class TensorParallelGroup(_Group):
    """Joins the ranks that share the layers of one pipeline stage."""

    def all_reduce(self, x: Any, out: Any) -> None:
        """Sums `x` over the ranks into `out`."""
        x, out = torch.as_tensor(x), torch.as_tensor(out)
        # Add in the ranks' order, since the order of gloo's and NCCL's own depends on where a row lies in its batch.
        first, second, *others = self._gather(x.contiguous())
        torch.add(first, second, out=out)
        for other in others:
            out += other

    def all_gather(self, widths: Sequence[int], x: Any, out: Any) -> None:
        """Concatenates the ranks' columns into `out`."""
        x, out = torch.as_tensor(x), torch.as_tensor(out)
        parts = self._gather(torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])))
        for columns, part in zip(out.split(widths, dim=1), parts, strict=True):
            columns.copy_(part[:, : columns.shape[1]])

    @cached_property
    def _nccl(self) -> Any:
        return dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self._store), self.rank, self.size, _TIMEOUT)

    def _gather(self, x: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        (self._nccl if x.is_cuda else self._gloo).allgather([parts], [x]).wait()
        return parts


class PipelineParallelGroup(_Group):
    """Joins one rank of each pipeline stage."""

    _sending: Any = None

    def receive(self, rows: int, width: int) -> Floats:
        received = np.empty((rows, width), np.float32)
        self._gloo.recv([torch.from_numpy(received)], self.rank - 1, 0).wait()
        return received

    def send(self, rows: Floats) -> None:
        """Waits only for the previous send, so that the next step can start while these rows travel."""
        if self._sending:
            self._sending.wait()
        self._sending = self._gloo.send([torch.from_numpy(rows)], self.rank + 1, 0)
