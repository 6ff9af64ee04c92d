"""What a process does with its environments, whether each has one agent or many."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from a2c_ppo_acktr.core.errors import EnvError, UsageError
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.calls import Failure, Request
from a2c_ppo_acktr.envs.faults import COLLISION, Heartbeat, close_env, env_error
from a2c_ppo_acktr.envs.instance.instance import Instance
from a2c_ppo_acktr.envs.instance.snapshot import Restored
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.repeatability import why_shared
from a2c_ppo_acktr.state.user_code import UserCode

Calls = Sequence[Request | None]


class BaseStepper(ABC):
    """Owns some consecutive environments, and says which of them failed."""

    noun = "Environment"

    def __init__(
        self,
        factory: EnvFactory,
        slots: range,
        seed: int,
        heartbeat: Heartbeat,
        instances: list[Instance] | None,
        place: str,
    ) -> None:
        self._factory, self._slots, self._heartbeat, self._place = factory, slots, heartbeat, place
        self._seeds = [derive_seed(seed, Stream.ENVIRONMENT, slot) for slot in slots]
        self._instances = instances or []
        self._code = cache(self._find_code)  # found at the first reset

    @property
    def _envs(self) -> list[Any]:
        return [instance.env for instance in self._instances]

    def build(self) -> None:
        try:
            with self._guarded():
                for slot, seed in zip(self._slots, self._seeds, strict=True):
                    self._heartbeat.enter(slot)
                    self._instances.append(self._factory.instance(slot, seed))
                    self._instances[-1].find_code = self._code
        except EnvError as error:  # though the probe could build one
            raise EnvError(f"{error}{COLLISION * (not self._factory.index_kwarg)}") from None

    @abstractmethod
    def reset(self) -> None:
        """Start every environment from its seed."""

    @abstractmethod
    def step(self) -> None:
        """Take the packet's actions, and write the results there."""

    def save(self) -> dict[int, State]:
        """Return the state of each environment, by its number."""
        with self._guarded():
            # After a restart of its episodes a run has other seeds than its settings give.
            return {
                slot: self._save_game(row) | {"slot_seed": self._seeds[row]}
                for row, slot in enumerate(self._slots)
            }

    def restore(self, states: dict[int, State], calls: Calls = ()) -> Restored:
        """Bring back each environment's state, up to the first that fails."""
        restored = Restored()
        with self._guarded():
            for row, slot in enumerate(self._slots):
                self._heartbeat.enter(slot)
                if states[slot]["slot_seed"] is not None:
                    self._seeds[row] = states[slot]["slot_seed"]
                one = self._restore_slot(row, states[slot], calls)
                restored |= one.of(f"{self.noun.lower()} {slot}")
                if restored.failure:
                    break
        return restored

    def ask(self, request: Request) -> dict[int, Any]:
        """Return each environment's answer. Every one is asked, even if another fails."""
        answers = {}
        with self._guarded():
            for row, slot in enumerate(self._slots):
                self._heartbeat.enter(slot)
                try:
                    answers[slot] = self._instances[row].answer(request, self._steps_played(row))
                except UsageError as error:
                    answers[slot] = Failure(error)
                except Exception as error:
                    answers[slot] = Failure(self._env_error(error))
        return answers

    def why_unrepeatable(self) -> str | None:
        code = self._code()
        return why_shared(self._factory.name, code) if code else None

    def close(self) -> None:
        while self._instances:
            close_env(self._instances.pop().env, self._factory.name)

    @abstractmethod
    def _steps_played(self, row: int) -> int: ...

    @abstractmethod
    def _save_game(self, row: int) -> State: ...

    @abstractmethod
    def _restore_slot(self, row: int, state: State, calls: Calls) -> Restored: ...

    def _find_code(self) -> UserCode | None:
        is_stock = self._factory.repeatability.is_stock
        return None if is_stock else self._factory.user_code(self._instances[0].env)

    def _env_error(self, error: BaseException) -> EnvError:
        slot = self._slots.start if self._heartbeat.slot is None else self._heartbeat.slot
        return env_error(error, self._factory.name, slot, self._place, self.noun)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._env_error(error) from None
        finally:
            self._heartbeat.leave()
