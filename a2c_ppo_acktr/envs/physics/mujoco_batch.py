"""``mujoco.batch``: MuJoCo's own bits, on any number of threads."""

from typing import ClassVar

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from a2c_ppo_acktr.core.errors import EnvError, UsageError
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.envs.physics.model import Model

_NO_STAGE, _UP_TO_VELOCITY = int(mujoco.mjtStage.mjSTAGE_NONE), int(mujoco.mjtStage.mjSTAGE_VEL)
_BLOW_UPS = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)
# Degrees of freedom times force evaluations: about 0.1 ms, which repays waking a thread.
_WORK_PER_THREAD = 160


class MujocoBatch:
    name: ClassVar[str] = "mujoco-batch"
    supports: ClassVar[frozenset[str]] = frozenset(
        {"qpos", "qvel", "ctrl", "act", "mass", "friction"}
    )

    def __init__(self, model: Model, count: int, threads: int | None) -> None:
        self._model, mj = model, model.mj
        self.threads = _worthwhile_threads(model, count) if threads is None else max(1, threads)
        try:
            self._batch = batch = Batch(mj, count, self.threads)
        except ValueError as error:
            raise UsageError(f"mujoco-batch cannot run {model.path}: {error}") from None
        self._qpos, self._qvel, self._ctrl = map(batch.bind, ("qpos", "qvel", "ctrl"))
        self._fields = [(batch.bind(name), columns) for name, columns in model.fields.items()]
        self._sensed = model.sensor_columns()
        self._sensors = batch.bind("sensordata") if len(self._sensed) else None
        self._sensor_slots = slice(model.simulated - len(self._sensed), model.simulated)
        # MuJoCo puts a row that blows up back at rest, and only these counts show it.
        self._blow_ups = batch.warning[:, _BLOW_UPS, 1]
        self._bodies = [mj.body(name).id for name in model.plan.masses]
        self._geoms = [mj.geom(name).id for name in model.plan.frictions]
        varied = {"body_mass": self._bodies, "geom_friction": self._geoms}
        self._varied = {field: batch.expand(field) for field, ids in varied.items() if ids}

    def step(self, controls: np.ndarray, out: np.ndarray) -> list[int]:
        self._ctrl[:] = controls
        stage = _NO_STAGE if self._sensors is None else _UP_TO_VELOCITY  # or they lag a substep
        try:
            self._batch.step(None, self._model.frame_skip, stage)
        except SimulationError as error:
            raise EnvError(str(error)) from None
        self._read(slice(None), out)
        return self._blow_ups.nonzero()[0].tolist() if np.count_nonzero(self._blow_ups) else []

    def reset(self, rows: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
        batch, columns = self._batch, self._model.start
        if self._bodies:
            self._varied["body_mass"][rows[:, None], self._bodies] = starts[:, columns["mass"]]
            batch.set_const(rows)
        if self._geoms:
            frictions = starts[:, columns["friction"]]
            self._varied["geom_friction"][rows[:, None], self._geoms, 0] = frictions
        batch.reset(rows, stage=_NO_STAGE)
        self._qpos[rows], self._qvel[rows] = starts[:, columns["qpos"]], starts[:, columns["qvel"]]
        if self._sensors is not None:
            batch.forward(rows)
        self._read(rows, out)

    def arrays(self) -> dict[str, np.ndarray]:
        return {"state": self._batch.state, **self._varied}  # the state has the warm start

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self._batch.reset(stage=_NO_STAGE)  # clears the counts of warnings
        for name, array in self.arrays().items():
            array[:] = arrays[name]
        if self._bodies:
            self._batch.set_const()

    def _read(self, rows: np.ndarray | slice, out: np.ndarray) -> None:
        for values, columns in self._fields:
            out[:, columns] = values[rows]
        if self._sensors is not None:
            out[:, self._sensor_slots] = self._sensors[rows][:, self._sensed]


def _worthwhile_threads(model: Model, count: int) -> int:
    evaluations = 4 if model.mj.opt.integrator == int(mujoco.mjtIntegrator.mjINT_RK4) else 1
    work = count * model.frame_skip * evaluations * model.mj.nv
    return max(1, min(usable_cores(), count, work // _WORK_PER_THREAD))
