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
from a2c_ppo_acktr.envs.instance.user_code import UserCode
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.repeatability import why_shared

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
        self._code = cache(self._find_code)  # once for each reset, save or restore of them all
        self._shared: dict[str, str] | None = None  # digests, from the first reset
        self.doubt: str | None = None  # about the latest restore

    @property
    def _envs(self) -> list[Any]:
        return [instance.env for instance in self._instances]

    def build(self) -> None:
        try:
            with self._guarded():
                for slot, seed in zip(self._slots, self._seeds, strict=True):
                    self._heartbeat.enter(slot)
                    self._instances.append(self._factory.instance(slot, seed))
                    self._instances[-1].code = self._code
        except EnvError as error:  # though the probe could build one
            raise EnvError(f"{error}{COLLISION * (not self._factory.index_kwarg)}") from None

    def reset(self) -> None:
        self._code.cache_clear()
        self._reset()
        self._note_shared()

    @abstractmethod
    def step(self) -> None: ...

    def save(self) -> dict[int, State]:
        self._code.cache_clear()
        with self._guarded():
            return {slot: self._save_slot(row) for row, slot in enumerate(self._slots)}

    def restore(self, states: dict[int, State], calls: Calls = ()) -> str | None:
        """Bring back each environment's state, or return why one cannot be."""
        self._code.cache_clear()
        self.doubt = None
        with self._guarded():
            for row, slot in enumerate(self._slots):
                self._heartbeat.enter(slot)
                self._seeds[row] = states[slot].get("slot_seed", self._seeds[row])
                if reason := self._restore_slot(row, states[slot], calls):
                    return f"{self.noun.lower()} {slot} {reason}"
                if not self.doubt and (doubt := self._instances[row].doubt):
                    self.doubt = f"{self.noun.lower()} {slot} {doubt}"
        self._note_shared()
        return None

    def ask(self, request: Request) -> dict[int, Any]:
        """Every environment hears of it, even if one fails."""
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
        if self._shared is None:
            return None
        return why_shared(self._factory.name, self._shared, self._find_code().table.digests())

    def close(self) -> None:
        while self._instances:
            close_env(self._instances.pop().env, self._factory.name)

    @abstractmethod
    def _reset(self) -> None: ...

    @abstractmethod
    def _steps_played(self, row: int) -> int: ...

    @abstractmethod
    def _save_game(self, row: int) -> State: ...

    @abstractmethod
    def _restore_slot(self, row: int, state: State, calls: Calls) -> str | None: ...

    def _save_slot(self, row: int) -> State:
        # After a restart of its episodes a run has other seeds than its settings give.
        return self._save_game(row) | {"slot_seed": self._seeds[row]}

    def _find_code(self) -> UserCode:
        return self._factory.user_code(self._instances[0].env)

    def _note_shared(self) -> None:
        if self._shared is None and not self._factory.repeatability.is_stock:
            self._shared = self._find_code().table.digests()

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
