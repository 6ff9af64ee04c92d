"""Saves an environment with its wrappers, and judges a restore of it."""

from collections.abc import Collection
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import layers
from a2c_ppo_acktr.state import kinds
from a2c_ppo_acktr.state.rebuild import NotRestored
from a2c_ppo_acktr.state.snapshot import Snapshot
from a2c_ppo_acktr.state.table import Rules
from a2c_ppo_acktr.state.user_code import UserCode, is_stock

# Gymnasium's notes on how an environment was built.
_BOOKKEEPING = {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
_FIXED_IN_STOCK = {"metadata", "_metadata", "observation_spaces", "action_spaces"}
_FIXED_IN_A_BATCH = {"envs", "env_fns", "_env_obs", "_observations"}  # its members are saved apart
_TAKE_CHARGE = "Give the environment state_dict() and load_state_dict()"


class Replay(NamedTuple):
    """Whether playing the saved episode again has led to the saved observation and score."""

    same_view: bool = False
    same_score: bool = False


class Restored(NamedTuple):
    """How a restore went. Each text ends a sentence that starts with the environment's name."""

    failure: str | None = None  # why its episode cannot go on
    doubts: tuple[str, ...] = ()  # why it may go on otherwise than an unbroken one

    def of(self, name: str) -> "Restored":
        """Start each sentence with this name."""
        doubts = tuple(f"{name} {each}" for each in self.doubts)
        return Restored(self.failure and f"{name} {self.failure}", doubts)

    def __or__(self, other: "Restored") -> "Restored":
        """Keep the first failure and the first doubts, since the copies mostly share them."""
        return Restored(self.failure or other.failure, self.doubts or other.doubts)


class EnvSnapshot:
    """Make one after the first reset. ``code`` is None where none of it is the user's."""

    def __init__(self, env: Any, code: UserCode | None) -> None:
        self._env, self._code = env, code
        rules = Rules(skipped=self._skipped, is_stock=self._is_stock, are_layers=True)
        if code:
            rules.outside, rules.code = code.shared_objects(), code.named.values()
            rules.has_user_code = bool(code.definitions)
            rules.own_packages = set(map(kinds.package_of, code.definitions.values()))
        self._snapshot = Snapshot(self._layers, rules)
        self.table = self._snapshot.table

    def save(self) -> State:
        """Return the table, and whether it needs a replay or the run's calls to complete it."""
        table = self._snapshot.table(with_states=True)
        facts = {"needs_replay": bool(table.gaps), "is_whole": not (table.gaps or table.covered)}
        return self._snapshot.save(table) | facts

    def restore(self, saved: State, replay: Replay) -> Restored:
        """Set all that the replay has left different, and check the result."""
        try:
            lost, edited, rewritten, table = self._snapshot.restore(saved)
        except NotRestored as reason:
            return Restored(str(reason))
        # A wrapper's bonus may follow earlier episodes. Then the score tells nothing of a stock
        # simulator, and its attributes stand in.
        unread = {path: text for path, _, text, is_in_stock in saved["unread"] if not is_in_stock}
        is_core_there = not unread and table.stock and not table.stock & rewritten
        hidden = [path for path, *_ in saved["unread"]]
        hidden += [path for path in lost if not table.is_within(path, table.covered)]
        if hidden and not (replay.same_view and (replay.same_score or is_core_there)):
            return Restored(f"keeps state in {hidden[0]:.80}, which could not be restored")
        lost, edited = (
            [x for x in xs if not table.is_within(x, table.stock)] for xs in (lost, edited)
        )
        unread |= self._code.unread() if self._code else {}
        doubts = [f"keeps state in {x:.80}, which was not restored. {_TAKE_CHARGE}" for x in lost]
        doubts += [f"now starts with another {path:.80}, and keeps that" for path in edited]
        doubts += [
            f"holds {path:.80} ({text}), whose state cannot be read. {_TAKE_CHARGE}"
            for path, text in unread.items()
        ]
        return Restored(None, tuple(doubts[:3]))

    def _layers(self) -> list[Any]:
        """Return the layers, down to a stock one that saves itself."""
        chain = layers(self._env)
        for depth, layer in enumerate(chain):
            if kinds.saves_itself(type(layer)) and is_stock(kinds.module_of(type(layer))):
                return chain[: depth + 1]
        return chain

    def _is_stock(self, layer: Any) -> bool:
        """Return whether it is left to the replay: beside the user's code, only a simulator."""
        home = kinds.module_of(type(layer))
        is_simple = home.startswith("gymnasium.") and "box2d" not in home
        return not self._code or (is_stock(home) and not is_simple and layer is self._layers()[-1])

    def _skipped(self, value: Any) -> Collection[str]:
        if isinstance(value, Space) and not self._code:
            return vars(value).keys() - {"_np_random"}
        if not kinds.is_environment(value):
            return ()
        skipped = _BOOKKEEPING if self._code else _BOOKKEEPING | _FIXED_IN_STOCK
        if isinstance(value, RecordEpisodeStatistics):
            return skipped | {"episode_start_time"}
        return skipped | _FIXED_IN_A_BATCH if isinstance(value, SyncVectorEnv) else skipped
