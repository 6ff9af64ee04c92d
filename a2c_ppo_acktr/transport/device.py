"""Moves packets up to the training device and actions down, and counts the trips."""

import contextlib

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.transport.packet import Packet


class HostLink:
    """The link to a storage in host memory: one copy in, and none out."""

    def __init__(self, records: Tensor) -> None:
        self._records = records.numpy()

    def upload(self, packet: Packet, row: int, columns: slice) -> None:
        self._records[row, columns] = packet.records

    def download(self, actions: Tensor) -> np.ndarray:
        return actions.numpy()

    def wait(self) -> None:
        """Nothing is ever in flight."""

    def close(self) -> None:
        """Nothing is pinned."""


class DeviceLink:
    """The link to a storage on an accelerator, through pinned memory.

    Uploads are asynchronous. ``download`` waits for the stream, and comes before every ``send``,
    so an upload is over before the workers write the next packet.
    """

    def __init__(self, records: Tensor) -> None:
        self._records = records
        self._is_cuda = records.is_cuda
        self._sources: dict[Packet, tuple[Tensor, Tensor | None]] = {}
        self._registered: list[int] = []
        self._action_buffers: dict[torch.Size, Tensor] = {}
        self.uploads = 0
        self.downloads = 0

    def upload(self, packet: Packet, row: int, columns: slice) -> None:
        if packet not in self._sources:
            shared = torch.from_numpy(packet.records)
            staging = None if self._register(shared) else self._pinned_like(shared)
            self._sources[packet] = shared, staging
        shared, staging = self._sources[packet]
        source = shared if staging is None else staging.copy_(shared)
        self._records[row, columns].copy_(source, non_blocking=True)
        self.uploads += 1

    def download(self, actions: Tensor) -> np.ndarray:
        if actions.shape not in self._action_buffers:
            self._action_buffers[actions.shape] = self._pinned_like(actions)
        host = self._action_buffers[actions.shape].copy_(actions, non_blocking=True)
        self.wait()
        self.downloads += 1
        return host.numpy()

    def wait(self) -> None:
        """Return once the packets may be overwritten."""
        if self._is_cuda:
            torch.cuda.current_stream(self._records.device).synchronize()

    def close(self) -> None:
        """Unpin the packets; this must come before their memory is freed."""
        self.wait()
        while self._registered:
            torch.cuda.cudart().cudaHostUnregister(self._registered.pop())
        self._sources.clear()

    def _pinned_like(self, tensor: Tensor) -> Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=self._is_cuda)

    def _register(self, shared: Tensor) -> bool:
        """Pin shared memory where it lies; ``pin_memory()`` would make a private copy."""
        if not self._is_cuda:
            return False
        if int(torch.cuda.cudart().cudaHostRegister(shared.data_ptr(), shared.nbytes, 0)) == 0:
            self._registered.append(shared.data_ptr())
            return True
        # CUDA reports the refusal again at the next launch, so spend it on one that can fail.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._records.device)
        return False


def link_to(records: Tensor) -> HostLink | DeviceLink:
    return HostLink(records) if records.is_cpu else DeviceLink(records)
