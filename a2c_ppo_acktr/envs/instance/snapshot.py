"""Saves what has changed in an environment since its first reset, and checks a restore."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from a2c_ppo_acktr.core.fingerprints import data_fingerprint
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import layers
from a2c_ppo_acktr.envs.instance.restore import Restorer
from a2c_ppo_acktr.envs.instance.set_order import reordered, set_orders
from a2c_ppo_acktr.envs.instance.table import Node, Table
from a2c_ppo_acktr.envs.instance.user_code import UserCode, is_stock
from a2c_ppo_acktr.envs.plain_data import NotPlain, NotRestored, encode
from a2c_ppo_acktr.envs.snapshot import finish_restoring, save_attributes, saves_itself

_LARGEST_VALUE = 2**22  # items, or 16 bytes each of an array
_TAKE_CHARGE = "Give the environment state_dict() and load_state_dict()"


class Snapshot:
    """For an environment with code of the user's in it.

    A stock simulator at its core, or a layer that saves itself, is left to ``envs.snapshot``.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._start: dict[str, Node] | None = None
        self._replaced: Any = None  # kept alive, since their finalisers may close what lives on
        self.doubt: str | None = None  # why the latest restore may not have been exact

    def start(self, code: UserCode | None = None) -> None:
        """Call after a seeded reset. The first tells constants from state."""
        if self._start is None:
            self._start = self.table(code).nodes

    def table(self, code: UserCode | None = None) -> Table:
        named, core = self._layers()
        walked = list(named)[: next((i for i, x in enumerate(named.values()) if x is core), None)]
        return Table({name: named[name] for name in walked}, code.table if code else None, named)

    def save(self, code: UserCode | None = None) -> State:
        table, start, core = self.table(code), self._start or {}, self._layers()[1]
        changed = _differing(table.nodes, start)
        bulk = {}
        for path in changed:
            if path in table.nodes and table.nodes[path].kind == "bulk":
                with suppress(NotPlain):  # a replay may yet bring it back
                    bulk[path] = encode(table.values[path], _LARGEST_VALUE)
        attributes, opaque = ("{}", []) if core is None else save_attributes(core)
        return {
            "table": json.dumps({"nodes": table.nodes, "changed": changed, "bulk": bulk}),
            "set_orders": set_orders(table),
            "attributes": attributes,
            "opaque": opaque[0] if opaque else None,
            "wrapped": _wrapped_digest(core),
            "needs_replay": not saves_itself(core)
            or any(node.kind == "unchecked" for node in table.nodes.values()),
        }

    def restore(
        self, state: State, repeated: bool, code: UserCode | None = None, same_view: bool = False
    ) -> str | None:
        """``repeated`` says that a replay has led to the saved observation and score.

        Returns why the episode cannot go on; if it can, but maybe not exactly, sets ``doubt``.
        """
        self.doubt, core = None, self._layers()[1]
        if core is not None:
            # A wrapper's bonus may follow earlier episodes. Then the score tells nothing of the
            # simulator, and its attributes stand in.
            is_there = repeated or (same_view and save_attributes(core)[0] == state["attributes"])
            if reason := finish_restoring(core, state, is_there):
                return reason
        stored = json.loads(state["table"])
        saved = {path: Node(a, b, tuple(c)) for path, (a, b, c) in stored["nodes"].items()}
        now = self.table(code)
        if missing := [name for name in now.spans if name not in saved]:
            return f"now has the layer {missing[0]}, which it had not"
        kept = self._constants(saved, set(stored["changed"]), now)
        definitions = list(code.definitions.values()) if code else []
        restorer = Restorer(saved, stored["bulk"], now, kept, definitions)
        try:
            for name in now.spans:
                restorer.fill_layer(name)
        except NotRestored as reason:
            return str(reason)
        self._replaced = now.values
        after = self.table(code)
        if path := reordered(state.get("set_orders", {}), after, definitions):
            self.doubt = (
                f"may iterate over the set {path:.80}, whose order cannot be restored. "
                "Iterate over sorted(...) of it, or keep a list or a dict"
            )
        shared = code.table.nodes if code else {}
        if path := next((path for path, x in shared.items() if x.kind == "unchecked"), None):
            self.doubt = (
                f"uses {path:.80} ({shared[path].text}), whose state cannot be read. "
                "Keep that state in plain attributes of the environment"
            )
        if state.get("wrapped") not in (None, _wrapped_digest(core)):
            self.doubt = (
                f"was not put back by {type(core).__name__}.load_state_dict, which answers for "
                "all that it wraps. Save that too, or remove the method and its state_dict"
            )
        return self._judge(saved, kept, repeated, after.nodes)

    def _layers(self) -> tuple[dict[str, Any], Any]:
        """Return every layer by a name of its own, and the first that is not for a table."""
        named: dict[str, Any] = {}
        chain = layers(self._env)
        for layer in chain:
            name = type(layer).__name__
            named[name + "'" * sum(type(x).__name__ == name for x in named.values())] = layer
        home = type(chain[-1]).__module__
        # Gymnasium's own tasks hold nothing that a table cannot follow, but for Box2D's.
        is_simple = home.startswith("gymnasium.") and "box2d" not in home
        simulator = chain[-1] if is_stock(home) and not is_simple else None
        return named, next(filter(saves_itself, chain), simulator)

    def _constants(self, saved: dict[str, Node], changed: set[str], now: Table) -> list[str]:
        """The paths that neither the run nor the replay has touched, and that differ."""
        start = self._start or {}
        return [
            path
            for path in _differing(saved, now.nodes, ignoring_names=True)
            if path not in changed and now.nodes.get(path) == start.get(path)
        ]

    def _judge(
        self, saved: dict[str, Node], kept: list[str], repeated: bool, after: dict[str, Node]
    ) -> str | None:
        differing = _differing(saved, after, ignoring_names=True)
        wrong = [path for path in differing if not _is_within(path, kept)]
        unchecked = [path for path, node in saved.items() if node.kind == "unchecked"]
        if (lost := wrong or unchecked) and not repeated:
            return f"keeps state in {lost[0]:.80}, and replaying its episode did not restore it"
        if wrong:
            self.doubt = f"keeps state in {wrong[0]:.80}, which was not restored. {_TAKE_CHARGE}"
        elif kept:
            self.doubt = (
                f"now starts with another {', '.join(f'{path:.80}' for path in kept[:3])} than "
                "when the run was saved, and keeps the new value"
            )
        elif unchecked:
            self.doubt = (
                f"holds {unchecked[0]:.80} ({saved[unchecked[0]].text}), whose state cannot be "
                f"read. Its episode was replayed, but what outlasts episodes there is lost. "
                f"{_TAKE_CHARGE}"
            )
        return None


def _wrapped_digest(core: Any) -> str | None:
    """Of the attributes under a wrapper that saves itself."""
    inner = layers(core)[1:] if saves_itself(core) else ()
    return data_fingerprint(save_attributes(inner[0])[0]) if inner else None


def _differing(
    one: Mapping[str, Node], other: Mapping[str, Node], ignoring_names: bool = False
) -> list[str]:
    """An attribute that only one has shows under its own path, so its holder may be let off."""

    def essence(node: Node | None) -> Any:
        return node[:2] if ignoring_names and node and node.kind == "object" else node

    paths = dict.fromkeys((*one, *other))
    return [path for path in paths if essence(one.get(path)) != essence(other.get(path))]


def _is_within(path: str, others: Iterable[str]) -> bool:
    return any(path == other or path.startswith((f"{other}.", f"{other}[")) for other in others)
