"""An MJCF file with a plan compiled against it: the columns of the packets that cross the bridge.

MuJoCo reads the file for every simulator, so its order and conventions are those of all.
"""

import hashlib
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from a2c_ppo_acktr.batched.physics import Plan
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean
from a2c_ppo_acktr.envs.single.simulators import route_mujoco_warnings

_BODY_SENSORS = ("FRAMEPOS", "FRAMEQUAT", "FRAMELINVEL", "FRAMEANGVEL")
_BODY_WIDTH = 13
FREE_JOINT, _BALL_JOINT = int(mujoco.mjtJoint.mjJNT_FREE), int(mujoco.mjtJoint.mjJNT_BALL)


class Model:
    """An MJCF file, and the place of each thing that a plan asks for in a state packet.

    The packet has a row for each environment: its fields, sensors, bodies, goal and step count.
    """

    def __init__(self, xml_file: str | os.PathLike[str], plan: Plan, frame_skip: int) -> None:
        self.path, self.plan, self.frame_skip = Path(xml_file), plan, frame_skip
        self.mj = mj = self._compile()
        self.sha256 = hashlib.sha256(self.path.read_bytes()).hexdigest()
        self.dt = mj.opt.timestep * frame_skip
        if not mj.nu:
            raise UsageError(f"{self.path} has no actuator, so a policy has nothing to control.")

        sizes = {"qpos": mj.nq, "qvel": mj.nv, "ctrl": mj.nu, "act": mj.na}
        _require_known(plan.fields, sizes, "state field", "A plan")
        self.fields, end = _side_by_side({name: sizes[name] for name in plan.fields}, 0)
        self.sensors, end = _side_by_side({n: mj.sensor(n).dim[0] for n in plan.sensors}, end)
        self.bodies, end = _side_by_side(dict.fromkeys(plan.bodies, _BODY_WIDTH), end)
        self.simulated = end  # the columns that the simulator fills
        self.goal = slice(end, end + plan.goal_size)
        self.width = self.goal.stop + 1

        rest = {
            "qpos": mj.qpos0,
            "qvel": np.zeros(mj.nv),
            "mass": [mj.body(name).mass[0] for name in plan.masses],
            "friction": [mj.geom(name).friction[0] for name in plan.frictions],
            "goal": np.zeros(plan.goal_size),
        }
        self.start, _ = _side_by_side({name: len(values) for name, values in rest.items()}, 0)
        self.rest = np.concatenate(list(rest.values()))  # a start that changes nothing
        free, ball = (mj.jnt_qposadr[mj.jnt_type == kind] for kind in (FREE_JOINT, _BALL_JOINT))
        self.quaternions = [slice(at, at + 4) for at in (*(free + 3), *ball)]  # within qpos

    @property
    def needs(self) -> set[str]:
        """The features that a simulator must support to run this model."""
        asked = {"mass": self.plan.masses, "friction": self.plan.frictions, "act": self.mj.na}
        return {*self.plan.fields, *(name for name, wanted in asked.items() if wanted)}

    def sensor_columns(self) -> np.ndarray:
        """Return where the packet's sensors and bodies lie in MuJoCo's ``sensordata``."""
        mj, own = self.mj, self.mj.nsensordata - _BODY_WIDTH * len(self.bodies)
        spans = [mj.sensor(n).adr[0] + np.arange(mj.sensor(n).dim[0]) for n in self.sensors]
        return np.concatenate([*spans, np.arange(own, mj.nsensordata)])

    def _compile(self) -> Any:
        if not self.path.is_file():
            raise UsageError(f"There is no MJCF file {self.path}. Check the task's xml_file.")
        route_mujoco_warnings(replace=True)
        plan, file = self.plan, str(self.path)
        try:
            spec = mujoco.MjSpec.from_file(file)
            _require_known(plan.sensors, (each.name for each in spec.sensors), "sensor", file)
            bodies = [each.name for each in spec.bodies[1:]]
            _require_known(plan.bodies + plan.masses, bodies, "body", file)
            _require_known(plan.frictions, (each.name for each in spec.geoms), "geom", file)
            for name in plan.bodies:  # as sensors, so that one gather reads them all
                for kind in _BODY_SENSORS:
                    spec.add_sensor(
                        type=getattr(mujoco.mjtSensor, f"mjSENS_{kind}"),
                        objtype=mujoco.mjtObj.mjOBJ_XBODY,
                        objname=name,
                    )
            with warnings.catch_warnings():  # a remark on Gymnasium's HalfCheetah
                warnings.filterwarnings("ignore", ".*settotalmass")
                return spec.compile()
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"{file} is not a valid MJCF file: {str(error).strip()}") from None


def _require_known(names: Iterable[str], known: Iterable[str], kind: str, owner: str) -> None:
    known = [name for name in known if name]
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" It has: {', '.join(known) or 'none'}."
            raise UsageError(f"{owner} has no {kind} {name!r}.{hint}")


def _side_by_side(widths: Mapping[str, int], start: int) -> tuple[dict[str, slice], int]:
    columns = {}
    for name, width in widths.items():
        columns[name] = slice(start, start := start + int(width))
    return columns, start
