"""Learns from throw-away instances what an environment needs in order to repeat."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.envs.base import layers
from a2c_ppo_acktr.envs.faults import Heartbeat, explaining_failure, probing
from a2c_ppo_acktr.envs.instance.instance import Instance
from a2c_ppo_acktr.envs.single.factory import EnvFactory, Repeatability
from a2c_ppo_acktr.state.generators import NUMPY, global_states, sources_used_since
from a2c_ppo_acktr.state.user_code import UserCode, is_stock

_STEPS = 8
_STEP_SECONDS = 0.05  # for all of them
_TOO_SLOW_TO_REPEAT = 5.0  # seconds

_Factory = TypeVar("_Factory", bound=EnvFactory)
_Spec = TypeVar("_Spec")
Course = Iterator[tuple[float, bytes]]  # the seconds and the records of a reset, then of each step


class _Sample(NamedTuple):
    repeatability: Repeatability
    seconds: list[float]
    records: list[bytes]
    code: UserCode  # with the data that the copies share, as it was after this trial
    is_worth_repeating: bool  # it was quick, and did not fail


@dataclass
class Examination(Generic[_Factory, _Spec]):
    """Tries an environment before training, to learn its spaces, speed and randomness.

    ``describe`` resets an instance with the seed 0. ``play`` then steps it as training would.
    """

    factory: _Factory
    timeout: float
    describe: Callable[[_Factory, Instance], _Spec]
    play: Callable[[_Factory, _Spec, Instance, Heartbeat], Course]
    noun: str = "Environment"
    spec: _Spec = dataclasses.field(init=False)
    env_id: str | None = None  # of the instance, if Gymnasium made it

    def run(self, timed: bool, workers: int | None, compare: bool = True) -> float | None:
        """Set ``spec`` and the factory's repeatability. If ``timed``, return the seconds of a step.

        Workers that the user asked for are there to take the crashes, so then it takes no step.
        """
        code, module = self.factory.user_code(), self.factory.name.rpartition(":")[0]
        is_own = bool(code.definitions or (module and not is_stock(module)))
        guess = Repeatability(not is_own, frozenset(code.sources))
        self._adopt(guess)
        steps = _STEPS if timed or (compare and is_own and not workers) else 0
        first = reference = self._try(steps, must_work=timed)
        self._adopt(repeatability := first.repeatability)
        if (
            compare
            and first.is_worth_repeating
            and (repeatability.sources or not repeatability.is_stock)
        ):
            steps = max(len(first.records) - 1, 0)
            if repeatability.sources - guess.sources - {NUMPY} or guess.is_stock:
                reference = self._try(steps)
            self._adopt(
                repeatability._replace(why_unrepeatable=self._fault(reference, self._try(steps)))
            )
        return statistics.median(first.seconds[1:]) if timed else None

    def _adopt(self, repeatability: Repeatability) -> None:
        self.factory = dataclasses.replace(self.factory, repeatability=repeatability)

    def _try(self, steps: int, must_work: bool = False) -> _Sample:
        factory, repeatability = self.factory, self.factory.repeatability
        started = time.perf_counter()
        before, is_first = global_states(), not hasattr(self, "spec")
        with explaining_failure(factory.name, factory.keywords()):
            instance = factory.instance(0, seed=0)
        if not repeatability.is_stock:
            instance.find_code = partial(factory.user_code, instance.env)
        else:  # what its imports draw is no matter
            before = global_states()
        seconds, records, has_failed = [], [], False
        with (
            closing(instance.env),
            probing(factory.name, self.timeout, noun=self.noun) as heartbeat,
        ):
            if is_first:
                self.spec = self.describe(factory, instance)
                self.env_id = getattr(getattr(layers(instance.env)[-1], "spec", None), "id", None)
            else:
                instance.reset(0)
            code = factory.user_code(instance.env)
            is_own = bool(code.definitions) or not repeatability.is_stock
            course = self.play(factory, self.spec, instance, heartbeat)
            try:
                for elapsed, record in course if steps or is_own or not is_first else ():
                    seconds.append(elapsed)
                    records.append(record)
                    if len(seconds) > steps or sum(seconds[1:]) > _STEP_SECONDS:
                        break
            except EnvError:
                if must_work:
                    raise
                has_failed = True  # the run will come to it, and say where
            if is_own:
                code.follow(instance.snapshot.table())
        sources = repeatability.sources | code.sources | sources_used_since(before)
        if instance.generators and instance.generators.has_drawn_from_numpy():
            sources |= {NUMPY}
        return _Sample(
            Repeatability(not is_own, sources),
            seconds,
            records,
            factory.user_code(instance.env),
            not has_failed and time.perf_counter() - started < _TOO_SLOW_TO_REPEAT,
        )

    def _fault(self, one: _Sample, other: _Sample) -> str | None:
        """Return why two trials did not repeat. A cache fills in the first, so it is no fault."""
        if reason := why_shared(self.factory.name, one.code):
            return reason
        if all(a == b for a, b in zip(one.records, other.records, strict=False)):
            return None
        return (
            f"Two copies of {self.factory.name} with the same seed and actions behaved "
            "differently, so this run cannot be repeated. Draw only from self.np_random, and not "
            "from the clock, the system's entropy or another process."
        )


def why_shared(env_name: str, code: UserCode) -> str | None:
    """Name a global or a class attribute that has changed since ``code`` was found."""
    if not (changed := code.changed_data()):
        return None
    return (
        f"The copies of {env_name} in one process share {changed[0]}, which changes as they "
        "run. So the result may depend on --num-workers, and a resume is not exact. Keep "
        "that in the instance (self), and change it from outside with set_attr."
    )
