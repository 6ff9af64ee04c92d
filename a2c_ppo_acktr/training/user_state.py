"""Saves and restores what the user's objects hold: algorithms, transforms, networks, callbacks."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from a2c_ppo_acktr.core.errors import RunError, UsageError
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.state.kinds import package_of
from a2c_ppo_acktr.state.rebuild import NotRestored
from a2c_ppo_acktr.state.snapshot import Snapshot
from a2c_ppo_acktr.state.table import TOO_LARGE, Rules, Table
from a2c_ppo_acktr.state.user_code import UserCode

_ADVICE = (
    "Keep plain data there, give the class state_dict() and load_state_dict(), or list the "
    "attribute in its `never_saved`."
)


class global_data:
    """Has, as its attributes, the globals and the class attributes that the user's code names."""


class UserState:
    """Make one when ``objects`` have been built. It refuses them if they cannot be saved.

    ``outside`` is what the run saves itself, by name. An object that ``learns`` may hold nothing
    that a checkpoint cannot; any other may hold a library's native objects too.
    """

    def __init__(
        self,
        objects: Sequence[Any],
        outside: Mapping[str, Any],
        policy: ActorCritic,
        learns: Sequence[Any] = (),
    ) -> None:
        self._objects, self._globals = objects, global_data()
        self._code = UserCode(map(type, objects))
        self._strict = tuple(f"{type(each).__name__}." for each in learns)
        weights = policy.state_dict(keep_vars=True).values()
        outside = {**outside, **Table([policy.spec], Rules()).objects}  # a probe drew from it
        self._rules = rules = Rules(outside, self._code.named.values(), set(map(id, weights)))
        rules.device = str(next(iter(weights)).device)
        self._snapshot = Snapshot(self._roots, rules)
        first = self._snapshot.start
        self._code.follow(first)
        rules.has_user_code = bool(self._code.definitions)
        rules.own_packages = set(map(package_of, self._code.definitions.values()))
        for table in (first, self._snapshot.table(with_states=True)) if learns else [first]:
            if obstacle := self._obstacle(table, at_start=True):
                raise UsageError(obstacle)

    def meet(self, callbacks: Sequence[Any]) -> None:
        """Let the objects come to hold these callbacks, or functions that they name: as hooks."""
        rules, code = self._rules, UserCode(map(type, callbacks))
        rules.outside = {**rules.outside, **{f"callback {i}": x for i, x in enumerate(callbacks)}}
        rules.code = [*rules.code, *code.named.values()]
        rules.own_packages = {*rules.own_packages, *map(package_of, code.definitions.values())}
        rules.has_user_code |= bool(callbacks)

    def state_dict(self) -> State:
        table = self._snapshot.table(with_states=True)
        if obstacle := self._obstacle(table, at_start=False):
            raise RunError(obstacle)
        return self._snapshot.save(table)

    def load_state_dict(self, saved: State) -> list[str]:
        """Restore the objects. Returns why they may go on otherwise than unbroken ones."""
        write_globals = partial(self._code.write_data, vars(self._globals))
        try:
            lost, edited, *_ = self._snapshot.restore(saved, write_globals)
        except NotRestored as reason:
            raise UsageError(f"The checkpoint does not fit your classes: it {reason}.") from None
        doubts = [f"{path:.80} could not be restored" for path in lost]
        doubts += [f"{path:.80} now starts with another value, and keeps that" for path in edited]
        doubts += [
            f"{path:.80} holds {text}, whose state cannot be read"
            for path, kind, text, _ in saved["unread"]
            if kind != "handle"
        ]
        return doubts[:3]

    def _roots(self) -> list[Any]:
        vars(self._globals).update(self._code.read_data())
        return [*self._objects, self._globals]

    def _obstacle(self, table: Table, at_start: bool) -> str | None:
        """Name the first thing that must be saved and cannot be."""
        for path, (kind, text, *_) in table.gaps.items():
            value = table.objects.get(path)
            is_constant = kind == "opaque" and type(value).__hash__ not in (None, object.__hash__)
            is_state = text == TOO_LARGE or isinstance(value, Iterator)
            if kind == "handle" or path.startswith(f"{global_data.__name__}."):
                continue
            if (at_start and is_state) or (path.startswith(self._strict) and not is_constant):
                return f"{path:.80} holds {text}, which a checkpoint cannot. {_ADVICE}"
        return None
