"""MotrixSim, in MuJoCo's conventions.

Its solver keeps a warm start that can be neither read nor cleared, and that outlasts a reset. So
the state is kept here, and every step runs in a new ``SceneData``: a resume is then exact, and an
episode owes nothing to the one before.
"""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from importlib import import_module
from typing import Any, ClassVar

import mujoco
import numpy as np

from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.envs.physics.model import FREE_JOINT, Model

_LINK_QUERIES = ("LinkPosition", "LinkRotation", "LinkLinearVelocity", "LinkAngularVelocity")
_QUATERNION_SENSORS = (mujoco.mjtSensor.mjSENS_FRAMEQUAT, mujoco.mjtSensor.mjSENS_BALLQUAT)
_ONLY_LOOKS = ("texture", "material", "light", "camera", "visual", "size")


class Motrix:
    name: ClassVar[str] = "motrix"
    supports: ClassVar[frozenset[str]] = frozenset({"qpos", "qvel", "ctrl", "mass", "friction"})
    threads = 0  # of the one pool that the process has

    def __init__(self, model: Model, count: int, threads: int | None) -> None:
        self._model, plan = model, model.plan
        self._starts = np.tile(model.rest, (count, 1)).astype(np.float32)  # of the next step
        self._moving = model.start["qvel"].stop
        with _condensed_warnings(model.path.name):
            self._motrix = import_module("motrixsim")
            if not Motrix.threads:
                Motrix.threads = usable_cores() if threads is None else max(1, threads)
                with contextlib.suppress(RuntimeError):  # the user's code has started it
                    self._motrix.init_thread_pool(Motrix.threads)
            try:
                self._scene = scene = self._motrix.load_model(model.path)
                self._query = scene.compile_query(self._sources())
                # Compiled only to refuse, with its reason, a body whose mass cannot be set.
                if plan.masses:
                    scene.compile_write({"mass": self._motrix.write.LinkMassOverride(plan.masses)})
            except Exception as error:
                raise UsageError(
                    f"motrix cannot run {model.path}: {error}. It supports only a part of MJCF; "
                    "try --env-backend mujoco-batch."
                ) from None
        self._require_same_layout()
        self._links = [scene.get_link(name) for name in plan.masses]
        self._geoms = [scene.get_geom(name) for name in plan.frictions]
        self._to_xyzw = _rolled(model.mj.nq, [each.start for each in model.quaternions], -1)
        self._from_xyzw = np.argsort(self._to_xyzw)
        self._to_wxyz = _rolled(model.simulated, list(self._packet_quaternions()), 1)

    def step(self, controls: np.ndarray, out: np.ndarray) -> list[int]:
        data = self._scene_data(self._starts)
        data.actuator_ctrls = controls.astype(np.float32)
        self._scene.step_n(data, self._model.frame_skip)
        moved = np.concatenate([data.dof_pos[:, self._from_xyzw], data.dof_vel], 1)
        self._starts[:, : self._moving] = moved
        self._read(data, out)
        return np.flatnonzero(~np.isfinite(moved).all(1)).tolist()

    def reset(self, rows: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
        self._starts[rows] = starts
        self._read(self._scene_data(self._starts[rows]), out)

    def arrays(self) -> dict[str, np.ndarray]:
        return {"state": self._starts}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self._starts[:] = arrays["state"]

    def _scene_data(self, starts: np.ndarray) -> Any:
        part = {name: starts[:, columns] for name, columns in self._model.start.items()}
        data = self._motrix.SceneData(self._scene, batch=[len(starts)])
        qpos, qvel = map(np.ascontiguousarray, (part["qpos"][:, self._to_xyzw], part["qvel"]))
        data.reset(self._scene, qpos, qvel)
        for link, masses in zip(self._links, part["mass"].T, strict=True):
            link.set_mass_override(data, masses.copy())
        for geom, sliding in zip(self._geoms, part["friction"].T, strict=True):
            friction = geom.get_friction_override(data).copy()
            friction[:, 0] = sliding
            geom.set_friction_override(data, friction)
        return data

    def _read(self, data: Any, out: np.ndarray) -> None:
        if self._model.sensors or self._model.bodies:  # or they lag a substep
            self._motrix.forward_kinematic(self._scene, data)
        values = self._query.allocate(data).execute(data).buffer
        out[:, : self._model.simulated] = values[:, self._columns[self._to_wxyz]]

    def _sources(self) -> dict[str, Any]:
        """Return what MotrixSim is asked for, in the order of the packet's columns."""
        query, plan = self._motrix.query, self._model.plan
        fields = {"qpos": "DofPosition", "qvel": "DofVelocity", "ctrl": "ActuatorControls"}
        sources = {name: getattr(query, fields[name])() for name in plan.fields}
        sources |= {f"sensor {name}": query.SensorValues([name]) for name in plan.sensors}
        for name in plan.bodies:
            sources |= {f"{kind} {name}": getattr(query, kind)([name]) for kind in _LINK_QUERIES}
        return sources

    def _packet_quaternions(self) -> Iterator[int]:
        model = self._model
        if "qpos" in model.fields:
            yield from (model.fields["qpos"].start + each.start for each in model.quaternions)
        for name, columns in model.sensors.items():
            if mujoco.mjtSensor(model.mj.sensor(name).type[0]) in _QUATERNION_SENSORS:
                yield columns.start
        yield from (columns.start + 3 for columns in model.bodies.values())

    def _require_same_layout(self) -> None:
        model, mj, scene = self._model, self._model.mj, self._scene
        joints = mj.jnt_qposadr[mj.jnt_type != FREE_JOINT].tolist()
        ours = (mj.nq, mj.nv, mj.nu, joints, model.simulated)
        sizes = (scene.num_dof_pos, scene.num_dof_vel, scene.num_actuators)
        if (*sizes, list(scene.joint_dof_pos_indices), len(self._columns)) != ours:
            raise UsageError(
                f"motrix reads the joints, actuators or sensors of {model.path} differently from "
                "MuJoCo, so their columns would be wrong. Use --env-backend mujoco-batch."
            )

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        """Return where the packet's columns lie in the query's buffer."""
        spans = [range(each.offset, each.offset + each.size) for each in self._query.fields]
        return np.array([column for span in spans for column in span], int)


def _rolled(width: int, quaternions: list[int], shift: int) -> np.ndarray:
    """Return the order of columns that rolls each quaternion: by 1 from xyzw to wxyz."""
    order = np.arange(width)
    for at in quaternions:
        order[at : at + 4] = np.roll(order[at : at + 4], shift)
    return order


@contextlib.contextmanager
def _condensed_warnings(file: str) -> Iterator[None]:
    """Turn the screenful that MotrixSim prints at every load into one line."""
    with tempfile.TemporaryFile() as printed:
        stderr = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        printed.seek(0)
        text = printed.read().decode(errors="replace")
    ignored = dict.fromkeys(re.findall(r"(\S+) at line", text))
    if names := ", ".join(name for name in ignored if not name.startswith(_ONLY_LOOKS)):
        _notice_once(f"MotrixSim ignores these parts of {file}: {names}.")


_notice_once = functools.cache(warn)
