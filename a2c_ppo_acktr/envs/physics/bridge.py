"""Joins a simulator on the host to tensors on the device, with one transfer for each boundary."""

from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.batched.physics import Start, State
from a2c_ppo_acktr.envs.physics import checks
from a2c_ppo_acktr.envs.physics.model import Model
from a2c_ppo_acktr.envs.physics.simulator import BridgeError, Diverged, Simulator, name_rows
from a2c_ppo_acktr.state.rebuild import NotRestored


class Transfers:
    """Copies between the host and the device, and counts the copies, on the CPU too."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self._in_flight = False
        names = ["uploads", "upload_bytes", "upload_seconds", "downloads", "download_bytes"]
        names += ["download_seconds", "syncs", "sync_seconds"]
        self.totals: dict[str, float] = dict.fromkeys(names, 0)

    def staging(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, pin_memory=self._is_cuda)

    def upload(self, staging: Tensor, target: Tensor) -> None:
        """Start a copy. ``settle`` must come before the staging buffer is written again."""
        started, totals = perf_counter(), self.totals
        target.copy_(staging, non_blocking=True)
        self._in_flight = True
        totals["uploads"] += 1
        totals["upload_bytes"] += staging.nbytes
        totals["upload_seconds"] += perf_counter() - started

    def download(self, source: Tensor, staging: Tensor) -> None:
        """Copy, and wait for the copy."""
        started, totals = perf_counter(), self.totals
        staging.copy_(source, non_blocking=True)
        totals["downloads"] += 1
        totals["download_bytes"] += staging.nbytes
        totals["download_seconds"] += perf_counter() - started
        self._sync()

    def settle(self) -> None:
        """Wait for the last upload, unless a download since then has done so."""
        if self._in_flight:
            self._sync()

    def _sync(self) -> None:
        started = perf_counter()
        if self._is_cuda:
            torch.cuda.current_stream(self._device).synchronize()
        self._in_flight = False
        self.totals["syncs"] += 1
        self.totals["sync_seconds"] += perf_counter() - started


class Bridge:
    """Connects a simulator on the host to tensors on the training device.

    Every row starts at rest. All staging buffers are made here, and are pinned on CUDA.
    """

    def __init__(self, model: Model, simulator: Simulator, count: int, device: Any) -> None:
        self.model, self.count, self.threads = model, count, simulator.threads
        self._simulator: Simulator | None = simulator
        # Two packets in turn, so that a reward can compare a state with the one before.
        self._packets = list(torch.zeros(2, count, model.width, dtype=torch.float64, device=device))
        self._states = [_state_over(model, packet) for packet in self._packets]
        self._current = 0
        self.device = self._packets[0].device
        self.transfers = Transfers(self.device)
        staging = self.transfers.staging
        self._packet = staging(count, model.width)
        self._control_shape = shape = (count, model.mj.nu)
        self._controls = {kind: staging(*shape, dtype=kind) for kind in checks.FLOATS}
        self._host_controls = {kind: each.numpy() for kind, each in self._controls.items()}
        self._flags = staging(count, dtype=torch.bool)
        self._starts = staging(count, len(model.rest))
        # The rows of a reset travel to the device with their number in the last column.
        self._started = staging(count, model.width + 1)
        self._device_starts = torch.zeros_like(self._starts, device=self.device)
        self._device_started = torch.zeros_like(self._started, device=self.device)
        self._rest = torch.from_numpy(model.rest).to(self.device)
        self._widths = [columns.stop - columns.start for columns in model.start.values()]
        self._host = self._packet.numpy()
        self.steps = self._host[:, -1]  # since each row's reset, known without a transfer
        self._written: np.ndarray | None = None
        self._diverged: set[int] = set()
        simulator.reset(np.arange(count), np.tile(model.rest, (count, 1)), self._host)
        self.transfers.upload(self._packet, self._packets[0])

    @property
    def state(self) -> State:
        self._open()
        return self._states[self._current]

    def rest(self, count: int) -> Start:
        """Return new tensors with the model's own values, for ``count`` rows."""
        return Start(*self._rest.expand(count, -1).clone().split_with_sizes(self._widths, 1))

    def write_controls(self, controls: Tensor) -> None:
        """Set the ``[environments, actuators]`` controls of the next step, with one download."""
        self._open()
        shape = self._control_shape
        checks.require_tensor("The controls", controls, shape, checks.FLOATS, self.device)
        self._written, staging = None, self._controls[controls.dtype]
        self.transfers.download(controls.detach() if controls.requires_grad else controls, staging)
        values = self._host_controls[controls.dtype]
        if rows := checks.unusable_rows(values):
            raise BridgeError(f"The controls of {name_rows(rows)} are NaN, infinite or huge.")
        self._written = values

    def step(self) -> State:
        """Simulate, and upload the new state. The one before stays readable until the next step."""
        simulator = self._sound()
        if self._written is None:
            raise BridgeError("A step came before its controls. Call write_controls first.")
        controls, self._written = self._written, None
        self.transfers.settle()
        lost = simulator.step(controls, self._host) + checks.unusable_rows(self._host)
        self.steps += 1
        self._current = 1 - self._current
        self.transfers.upload(self._packet, self._packets[self._current])
        if lost:
            self._diverged.update(lost)
            raise Diverged(self._diverged)
        return self._states[self._current]

    def read_flags(self, name: str, flags: Tensor) -> np.ndarray:
        """Download ``[environments]`` flags to the host, a byte for each."""
        self._open()
        checks.require_tensor(name, flags, (self.count,), (torch.bool,), self.device)
        self.transfers.download(flags, self._flags)
        return self._flags.numpy()

    def reset(self, rows: np.ndarray, start: Start) -> State:
        """Restart the ascending ``rows``, with one download of ``start`` and one upload of them."""
        simulator, starts = self._open(), self._download_starts(len(rows), start)
        checks.settle_starts(self.model, rows, starts)
        staging, arrived = self._started[: len(rows)], self._device_started[: len(rows)]
        started = staging.numpy()
        simulator.reset(rows, starts, started)
        started[:, self.model.goal] = starts[:, self.model.start["goal"]]
        started[:, -1] = rows  # the column before it, the steps, is always 0
        self._host[rows] = started[:, :-1]
        self._diverged.difference_update(rows.tolist())
        self.transfers.upload(staging, arrived)
        self._packets[self._current].index_copy_(0, arrived[:, -1].long(), arrived[:, :-1])
        return self.state

    def state_dict(self) -> dict[str, Any]:
        arrays = {**self._sound().arrays(), "packet": self._host}
        return {
            "model": self.model.sha256,
            "arrays": {name: torch.tensor(array) for name, array in arrays.items()},
            "transfers": dict(self.transfers.totals),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        simulator = self._open()
        saved = {name: tensor.cpu().numpy() for name, tensor in state["arrays"].items()}
        own = {**simulator.arrays(), "packet": self._host}
        try:
            if state["model"] != self.model.sha256:
                raise NotRestored(f"has another {self.model.path.name} than when it was saved")
            if _shapes(saved) != _shapes(own):
                raise NotRestored("has another plan, size or simulator than when it was saved")
            self.transfers.settle()
            simulator.restore(saved)
            self._host[:] = saved["packet"]
            self._written, self._diverged = None, set()
            self.transfers.upload(self._packet, self._packets[self._current])
        finally:
            self.transfers.totals.update(state["transfers"])

    def close(self) -> None:
        self.transfers.settle()
        self._simulator = None  # its threads end with it

    def _download_starts(self, count: int, start: Start) -> np.ndarray:
        """Return a copy of ``count`` starts on the host, with their fields side by side."""
        if not isinstance(start, Start):
            raise BridgeError(f"A reset needs a Start, not {type(start).__name__}.")
        for name, width, part in zip(start._fields, self._widths, start, strict=True):
            shape = (count, width)
            checks.require_tensor(f"A reset's {name}", part, shape, checks.FLOATS, self.device)
        packed, staging = self._device_starts[:count], self._starts[:count]
        with torch.no_grad():
            torch.cat([part.double() for part in start], 1, out=packed)
        self.transfers.download(packed, staging)
        return staging.numpy().copy()

    def _open(self) -> Simulator:
        if self._simulator is None:
            raise BridgeError("The simulator has been closed. Open a new one.")
        return self._simulator

    def _sound(self) -> Simulator:
        simulator = self._open()
        if self._diverged:
            raise Diverged(self._diverged)
        return simulator


def _shapes(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def _state_over(model: Model, packet: Tensor) -> State:
    """Name the columns of a ``[environments, model.width]`` state packet."""
    fields, sensors, bodies = (
        {name: packet[:, columns] for name, columns in named.items()}
        for named in (model.fields, model.sensors, model.bodies)
    )
    return State(model.dt, packet[:, model.goal], packet[:, -1], fields, sensors, bodies)
