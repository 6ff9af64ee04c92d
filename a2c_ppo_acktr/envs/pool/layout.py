"""How many workers there are, and which environments each steps. It never changes a result."""

from typing import Any, NamedTuple

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.envs.pool.spawning import CannotTravel, pack
from a2c_ppo_acktr.envs.single.repeatability import Examination

_WORTH_A_PROCESS = 30e-6  # seconds of stepping per round; less is lost in the hand-over
_FEW_CORES = 4


class WorkerLayout(NamedTuple):
    workers: int
    learner_steps: bool

    @classmethod
    def exactly(cls, workers: int) -> "WorkerLayout":
        """Return the layout for ``--num-workers``: the workers take every environment."""
        return cls(workers, learner_steps=workers == 0)

    @classmethod
    def automatic(cls, slots: int, step_seconds: float, cores: int) -> "WorkerLayout":
        useful = max(1, min(slots, cores, int(slots * step_seconds / _WORTH_A_PROCESS)))
        if useful == 1 or cores <= _FEW_CORES:
            return cls(useful - 1, learner_steps=True)
        busiest = -(-slots // min(useful, cores - 1))
        # The busiest worker sets the pace, so start no more than that pace needs.
        return cls(-(-slots // busiest), learner_steps=False)


def plan_workers(examination: Examination[Any, Any], config: EnvConfig) -> WorkerLayout:
    """Run the examination, which times the environment if the layout is left to us."""
    is_automatic = config.num_workers is None and config.num_processes > 1
    seconds = examination.run(is_automatic, config.num_workers)
    if seconds is None:
        return WorkerLayout.exactly(config.num_workers or 0)
    layout = WorkerLayout.automatic(config.num_processes, seconds, usable_cores())
    try:
        if layout.workers:
            pack(examination.factory, examination.factory.name)
    except CannotTravel as error:
        warn(f"Using no workers. {error}")
        return WorkerLayout.exactly(0)
    return layout


def share_out(lanes: list[slice], processes: int) -> list[list[range]]:
    """Give each process consecutive slots in each lane, evenly per lane and over all lanes."""
    shards: list[list[range]] = [[] for _ in range(processes)]
    for lane in lanes:
        start = lane.start
        for process, shard in enumerate(shards):
            count = sum(slot % processes == process for slot in range(lane.start, lane.stop))
            shard.append(range(start, start + count))
            start += count
    return shards
