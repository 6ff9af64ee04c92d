"""The ``EnvBatch`` of MAgent2: world i owns the i-th run of each group's slots."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.machine import format_bytes, usable_memory
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import ActionLayout, GroupSpec, MultiAgentEpisode, State
from a2c_ppo_acktr.envs.base import EnvBatch, EnvSource, even_slices
from a2c_ppo_acktr.envs.faults import Guard, Heartbeat, Watchdog
from a2c_ppo_acktr.envs.magent.games import WorldConfig, make_world_config
from a2c_ppo_acktr.envs.magent.world import Round, draw, new_grid
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.refusals import refuse_user_code
from a2c_ppo_acktr.transport.packet import Packet

_ROWS_AT_ONCE = 256  # so that converting a view stays in the cache
_BYTES_PER_CELL = 20  # the library's map
_BYTES_PER_CELL_TO_PLACE = 18  # our lists of free cells, for one world at a time
_BYTES_PER_AGENT = 200
_NOUN = "World"


class _WorldRunner:
    """Plays one world's rounds, one after another, and writes them into its rows of the packets."""

    world: Round

    def __init__(
        self,
        plan: WorldConfig,
        index: int,
        seed: int,
        packets: dict[str, Packet],
        codecs: Mapping[str, ObservationCodec],
        heartbeat: Heartbeat,
    ) -> None:
        self.guard = Guard(heartbeat, plan.name, range(index, index + 1), _NOUN)
        self._plan, self._index, self._packets = plan, index, packets
        self._seed = derive_seed(seed, Stream.ENVIRONMENT, index)
        self._obs = {name: _by_key(codecs[name], p.obs) for name, p in packets.items()}
        self._finals = {name: _by_key(codecs[name], p.final_obs) for name, p in packets.items()}
        self._round = 0

    def reset(self) -> None:
        for packet in self._packets.values():
            packet.records[...] = 0
        self._begin(0)
        self._show(first=True)

    def step(self) -> MultiAgentEpisode | None:
        packets = self._packets
        outcomes = self.world.step(
            {name: packets[name].actions[slots, 0] for name, slots in self.world.slots.items()}
        )
        for name, (slots, rewards, died) in outcomes.items():
            packet, dead = packets[name], slots[died]
            packet.records[dead] = 0
            packet.reward[:] = 0
            packet.terminated[:] = packet.truncated[:] = packet.first[:] = False
            packet.reward[slots] = rewards
            packet.terminated[slots if self.world.died_out else dead] = True
        if not self.world.is_over:
            self._observe(self._obs)
            return None
        if not self.world.died_out:
            self._observe(self._finals)
            for name, slots in self.world.slots.items():
                packets[name].truncated[slots] = True
        result = self.world.result(self._index)
        self._begin(self._round + 1)
        self._show(first=True)
        return result

    def save(self) -> State:
        return {"round": self._round} | self.world.save()

    def restore(self, state: State) -> bool:
        with self.guard:
            self._begin(state["round"])
        if not self.world.replay(state, self.guard):
            return False
        for packet in self._packets.values():
            packet.records[...] = 0
        self._show(first=not state["actions"])
        return True

    def _begin(self, number: int) -> None:
        vars(self).pop("world", None)  # two large worlds should not be in memory together
        self._round = number
        self.world = Round(self._plan, derive_seed(self._seed, Stream.ENVIRONMENT, number))

    def _show(self, first: bool) -> None:
        for name, slots in self.world.slots.items():
            self._packets[name].live[slots] = True
            self._packets[name].first[slots] = first
        self._observe(self._obs)

    def _observe(self, targets: dict[str, dict[str, np.ndarray]]) -> None:
        for name, slots in self.world.slots.items():
            for key, values in self.world.observe(name).items():
                _scatter(values, targets[name][key], slots)


def _by_key(codec: ObservationCodec, parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {str(leaf.path[0]): leaf.view_of(parts[leaf.part]) for leaf in codec.leaves}


def _scatter(values: np.ndarray, target: np.ndarray, slots: np.ndarray) -> None:
    is_whole = len(slots) == len(target)
    for start in range(0, len(slots), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        block = _as_float16(values[rows]) if target.dtype == np.float16 else values[rows]
        target[rows if is_whole else slots[rows]] = block


def _as_float16(view: np.ndarray) -> np.ndarray:
    """Round numbers from 0 to 1 down. numpy's own cast would cost more than the simulator does.

    The product moves the exponent from float32's bias of 127 to float16's of 15, and the shift
    drops the 13 bits of the fraction that float16 lacks.
    """
    bits = (view * np.float32(2.0**-112)).view(np.uint32)
    bits >>= 13
    return bits.astype(np.uint16).view(np.float16)


class MagentBatch(EnvBatch):
    def __init__(
        self,
        plan: WorldConfig,
        groups: dict[str, GroupSpec],
        codecs: Mapping[str, ObservationCodec],
        worlds: int,
        timeout: float,
        seed: int,
        lanes: int,
    ) -> None:
        self._plan, self._cuts = plan, even_slices(worlds, lanes)
        self._runners: list[_WorldRunner] = []
        self._finished: list[MultiAgentEpisode] = []
        heartbeat, lane_packets = Heartbeat(), []
        for cut in self._cuts:
            count = cut.stop - cut.start
            packets = {n: Packet.over(spec, count * plan.counts[n]) for n, spec in groups.items()}
            cuts = {name: even_slices(len(p.actions), count) for name, p in packets.items()}
            for place in range(count):
                rows = {name: packet.rows(cuts[name][place]) for name, packet in packets.items()}
                self._runners.append(
                    _WorldRunner(plan, cut.start + place, seed, rows, codecs, heartbeat)
                )
            lane_packets.append(packets)
        super().__init__(groups, lane_packets)
        self._watchdog = Watchdog(heartbeat, timeout, plan.name, _NOUN)

    def finished_rounds(self) -> list[MultiAgentEpisode]:
        finished, self._finished = self._finished, []
        return finished

    def picture(self) -> np.ndarray:
        """Return world 0 as it is now, as ``[height, width, 3]`` bytes."""
        if self._not_ready:
            raise RuntimeError(self._not_ready)
        return draw(self._runners[0].world)

    def _reset(self) -> None:
        self._finished = []
        for runner in self._runners:
            with runner.guard:
                runner.reset()

    def _finish_step(self, lane: int) -> None:
        for runner in self._runners[self._cuts[lane]]:
            with runner.guard:
                if result := runner.step():
                    self._finished.append(result)

    def _save(self) -> State:
        return {"plan": self._plan._asdict(), "worlds": [runner.save() for runner in self._runners]}

    def _restore(self, state: State) -> str | None:
        self._finished = []
        if state["plan"] != self._plan._asdict() or len(state["worlds"]) != len(self._runners):
            return "the worlds were saved with other settings"
        for index, (runner, saved) in enumerate(zip(self._runners, state["worlds"], strict=True)):
            if not runner.restore(saved):
                return f"replaying the round of world {index} did not lead to the saved state"
        return None

    def _close(self) -> None:
        self._watchdog.close()
        self._runners.clear()


def make_magent(config: EnvConfig) -> EnvSource:
    if config.wrapper:
        raise UsageError("--wrapper wraps Gymnasium environments, not MAgent2's. Leave it out.")
    refuse_user_code(config)
    plan, worlds = make_world_config(config.env_name, config.env_kwargs), config.num_processes
    grid = new_grid(plan.name, plan.map_size)
    groups, codecs = {}, {}
    for kind in plan.game.players:
        assert kind.still is not None
        handle = grid.get_handles()[kind.handle]
        view, features = grid.get_view_space(handle), grid.get_feature_space(handle)
        options = int(grid.get_action_space(handle)[0])
        space = spaces.Dict(
            features=spaces.Box(-np.inf, np.inf, features, np.float32),
            view=spaces.Box(0, 1, view, np.dtype(plan.game.view_dtype).type),
        )
        codecs[kind.name] = ObservationCodec(space, config.reading)
        groups[kind.name] = GroupSpec(
            slots=worlds * plan.counts[kind.name],
            observation_space=space,
            action_space=spaces.Discrete(options),
            parts=codecs[kind.name].parts,
            actions=ActionLayout((options,)),
            reading=config.reading,
            sparse_live=True,
            still_action=(float(kind.still),),
        )
    _require_countable(plan, groups)
    _require_memory(plan, groups, worlds)
    open_batch = partial(MagentBatch, plan, groups, codecs, worlds, config.env_timeout)
    return EnvSource(plan.name, groups, open_batch)


def _require_countable(plan: WorldConfig, groups: dict[str, GroupSpec]) -> None:
    """Refuse more agents than the library's 32-bit offsets into its buffer of views can reach."""
    for name, spec in groups.items():
        most = (2**31 - 1) // _view_size(spec)
        if plan.counts[name] > most:
            raise UsageError(
                f"--env-kwargs asks for {plan.counts[name]:,} {name} agents in a world, and "
                f"MAgent2 can hold {most:,}. Lower map_size, and raise --num-processes instead."
            )


def _require_memory(plan: WorldConfig, groups: dict[str, GroupSpec], worlds: int) -> None:
    """Refuse worlds that do not fit in memory, since the library would abort the process."""
    needed = plan.map_size**2 * (worlds * _BYTES_PER_CELL + _BYTES_PER_CELL_TO_PLACE)
    needed += worlds * sum(plan.counts.values()) * _BYTES_PER_AGENT
    for spec in groups.values():
        # The library's float32 observations, and a byte a step to replay the round from.
        per_slot = 4 * spaces.flatdim(spec.observation_space) + plan.max_steps
        needed += spec.slots * per_slot + Packet.bytes_needed(spec, spec.slots)
    if needed > (available := usable_memory()):
        raise UsageError(
            f"{worlds:,} world(s) of {plan.name} need about {format_bytes(needed)} of memory, and "
            f"{format_bytes(available)} is free. Lower --num-processes, or map_size or max_steps "
            "in --env-kwargs."
        )


def _view_size(spec: GroupSpec) -> int:
    assert isinstance(spec.observation_space, spaces.Dict)
    return math.prod(spec.observation_space["view"].shape or ())
