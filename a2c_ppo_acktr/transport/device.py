"""Moves packets up to the training device and actions down, and counts the trips."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.transport.packet import Packet, RecordLayout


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


class TensorLayout(RecordLayout):
    def views(self, records: Any) -> dict[str, Any]:
        return {
            name: records[..., field.offset : field.end]
            .view(getattr(torch, field.dtype))
            .view(*records.shape[:-1], *field.shape)
            for name, field in self.fields.items()
        }


class DevicePacket(Packet):
    """The same records and fields, as tensors.

    Looking at a value would wait for the device, so the writer has checked none. The reader does
    that for a whole rollout, and its errors name ``env_name``.
    """

    def __init__(
        self, spec: GroupSpec, device: torch.device, env_name: str, is_graphable: bool = False
    ) -> None:
        layout = TensorLayout(spec)
        both: Any = torch.zeros(2, spec.slots, layout.size, dtype=torch.uint8, device=device)
        actions: Any = torch.zeros(spec.slots, spec.actions.width, device=device)
        infos: Any = both.new_zeros(spec.slots, len(spec.info_keys), dtype=torch.float64)
        super().__init__(layout, both[0], both[1], actions, infos, spec.info_keys)
        # On small arrays, numpy's calls take a fraction of torch's time. But none can be recorded.
        self.numpy_view: Packet = self
        if both.is_cpu and not is_graphable:
            records, finals, actions, infos = map(Tensor.numpy, (*both, actions, infos))
            self.numpy_view = Packet(
                RecordLayout(spec), records, finals, actions, infos, spec.info_keys
            )
        self.env_name = env_name
        self.has_infos = False  # until a key is asked for or turns up, none is copied
        self.is_cut = True  # whether a row may have been truncated; on the CPU, that is known
        self.has_finals = True  # if not, the observations of the step before stand in for them
