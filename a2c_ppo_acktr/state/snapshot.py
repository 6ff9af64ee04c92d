"""Saves what has changed in some objects since their start, restores it, and checks the result."""

import json
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.state import kinds
from a2c_ppo_acktr.state.nodes import Node
from a2c_ppo_acktr.state.rebuild import MISSING, Builder, NotRestored
from a2c_ppo_acktr.state.table import Rules, Table
from a2c_ppo_acktr.state.user_code import is_stock

_CANNOT_BUILD = (NotRestored, LookupError, TypeError, ValueError, AttributeError, RuntimeError)
_CONSTANT = ["constant"]
_NEVER_BUILT = ("fixed", "opaque", "unread", "handle", "file")
# Anybody's state may name the methods of these.
_HARMLESS: tuple[type, ...] = (list, dict, set, deque, *get_args(kinds.AnyGenerator))


class Findings(NamedTuple):
    """What a restore found. Each is a list of paths, such as ``Maze.levels[0]``."""

    lost: list[str]  # they differ from what was saved
    edited: list[str]  # constants that now start with another value, and keep it
    rewritten: set[str]  # they differed before the restore
    table: Table  # of the objects after it


class Snapshot:
    """Make one when the objects have been built. ``roots`` returns them, and is called each time.

    An object that exists now is always restored in place, so whoever else holds it sees the change.
    A value that never changes is no state, so an edit to the code that sets it counts.
    """

    def __init__(self, roots: Callable[[], Sequence[Any]], rules: Rules) -> None:
        self._roots, self._rules = roots, rules
        self.start = Table(roots(), rules)
        self.start.buffers.clear()
        self._outlines = {name: outline(json.loads(row)) for name, row in self.start.rows.items()}
        self._outlines_text = json.dumps(self._outlines)
        self._replaced: Any = None  # kept alive, since their finalisers may close what lives on

    def table(self, with_states: bool = False) -> Table:
        """Describe the objects as they are now."""
        return Table(self._roots(), self._rules, self.start, with_states)

    def save(self, table: Table) -> State:
        """Return plain data: digests of the first table, and the rows that differ from it."""
        start = self.start.rows
        changed = {
            name: self._without_constants(name, row)
            for name, row in table.rows.items()
            if row != start.get(name)
        }
        return {
            "may_name_any_code": self._rules.has_user_code,  # runs/trust.py checks this claim
            "roots": table.roots,
            "start": self._outlines_text,
            "changed": json.dumps(changed),
            "gone": [name for name in start if name not in table.rows],
            "unread": [
                [path, kind, text, path in table.stock]
                for path, (kind, text, *_) in table.gaps.items()
                if kind != "opaque"
            ],
            "buffers": {
                digest: array.tobytes()
                for name in changed.keys() & table.buffers.keys()
                for digest, array in table.buffers[name].items()
            },
        }

    def restore(self, saved: State, finish: Callable[[], None] = lambda: None) -> Findings:
        """Make the objects what ``saved`` describes, call ``finish``, and check the result."""
        now = self.table()
        wanted, edited = self._merge(saved)
        restorer = _Restorer(saved, wanted, self.start, now, self._rules)
        restorer.run()
        finish()
        self._replaced, after = now.objects, self.table()
        lost = list(restorer.failures)
        if saved["gone"] is not None:  # an upgraded checkpoint holds only a part of each row
            lost += _differences(wanted, saved["roots"], after)
        return Findings(list(dict.fromkeys(lost)), edited, restorer.stale, after)

    def _without_constants(self, name: str, row: str) -> str:
        """Leave out the texts that have not changed, since one may be a password."""
        first = self._outlines.get(name)
        if not isinstance(first, dict) or (parts := _parts(node := json.loads(row))) is None:
            return row
        for label, part in parts.items():
            if isinstance(part, str) and _digest(part) == first.get(label):
                parts[label] = _CONSTANT
        return _with_parts(node, parts)

    def _merge(self, saved: State) -> tuple[dict[str, str], list[str]]:
        """Return the rows to restore, where constants have today's values, and the edited paths."""
        wanted, edited, gone = json.loads(saved["changed"]), list[str](), set(saved["gone"] or ())
        for name, then in json.loads(saved["start"]).items():
            if name in gone or name not in self.start.rows:
                continue
            now, today = self._outlines[name], self.start.rows[name]
            if name not in wanted:
                wanted[name] = today
                if isinstance(then, dict) and isinstance(now, dict):
                    edited += [name + label for label in then if now.get(label) != then[label]]
                elif then != now:
                    edited.append(name)
                continue
            node, constants = json.loads(wanted[name]), _parts(json.loads(today))
            parts = _parts(node)
            if parts is None or constants is None or not isinstance(then, dict):
                continue
            for label in then.keys() & constants.keys() & parts.keys():
                if parts[label] == _CONSTANT or _digest(parts[label]) == then[label]:
                    parts[label] = constants[label]
                    edited += [name + label] * (then[label] != _digest(parts[label]))
            if node[0] == "dict":  # an edit may have added keys; added attributes just stay
                parts |= {k: x for k, x in constants.items() if k not in then and k not in parts}
            wanted[name] = _with_parts(node, {k: x for k, x in parts.items() if x != _CONSTANT})
        return wanted, sorted(edited)


def outline(node: Node) -> dict[str, str] | str:
    """Return a digest of each part of a row, or of the whole row if its parts have no names."""
    parts = _parts(node)
    return _digest(node) if parts is None else {label: _digest(x) for label, x in parts.items()}


def _digest(node: Node) -> str:
    return f"{zlib.crc32(repr(node).encode()):x}"


def _parts(node: Node) -> dict[str, Node] | None:
    """Return the attributes of an object, or the items of a dict, by their labels."""
    if node[0] == "object":
        return {f".{name}": each for name, each in node[2].items()}
    return {f"[{json.dumps(key)}]": each for key, each in node[1]} if node[0] == "dict" else None


def _differences(wanted: Mapping[str, str], roots: list[str], found: Table) -> Iterator[str]:
    """Yield the paths at which a table differs from the wanted rows, whatever its rows' names."""
    twins = dict(zip(roots, found.roots, strict=False))
    waiting = list(twins)

    def is_same(old: Node, new: Node) -> bool:
        if isinstance(old, dict) and isinstance(new, dict):
            return is_same(list(map(list, old.items())), list(map(list, new.items())))
        if not (isinstance(old, list) and isinstance(new, list) and len(old) == len(new)):
            return repr(old) == repr(new)
        if len(old) == 2 and old[0] == new[0] == "ref" and str(old[1]) in wanted:
            waiting.extend({old[1]} - twins.keys())
            return bool(twins.setdefault(old[1], new[1]) == new[1])
        return all(map(is_same, old, new))

    for name in waiting:
        old, new = json.loads(wanted[name]), json.loads(found.rows.get(twins[name], "[0]"))
        if old[0] == new[0] == "object":  # which may have more attributes than were saved
            for key, part in old[2].items():
                if not (key in new[2] and is_same(part, new[2][key])):
                    yield f"{twins[name]}.{key}"
        elif not is_same(old, new):
            yield twins[name]


def _with_parts(node: Node, parts: Mapping[str, Node]) -> str:
    if node[0] == "object":
        return json.dumps([*node[:2], {label[1:]: x for label, x in parts.items()}, *node[3:]])
    return json.dumps(["dict", [[json.loads(label[1:-1]), x] for label, x in parts.items()]])


class _Restorer(Builder):
    """Builds the wanted rows.

    An object from the start is changed in place. A later one is built anew if it differs, since
    the object that now stands in its place may be a constant of some library.
    """

    def __init__(
        self, saved: State, wanted: dict[str, str], start: Table, now: Table, rules: Rules
    ) -> None:
        code = [*rules.code, *start.code.values(), *now.code.values()]
        super().__init__(code, any_class=rules.has_user_code)
        self.device, self._saved, self._wanted, self._now = rules.device, saved, wanted, now
        self._own_packages = rules.own_packages
        self._first = json.loads(saved["start"])
        self._live = start.objects | now.objects | dict(rules.outside)
        self._lasting = {name: start.objects[name] for name in self._first if name in start.objects}
        if len(saved["roots"]) > len(now.roots):
            raise NotRestored("had more wrappers when it was saved")
        for name, root in zip(saved["roots"], now.roots, strict=False):
            self._lasting.setdefault(name, now.objects[root])
        self._built: dict[str, Any] = {}
        self._loads: list[tuple[Any, Node]] = []
        self._name = ""
        self.failures: list[str] = []
        self.stale = self._find_stale()

    def run(self) -> None:
        """Restore each object that lasts, and then call each ``load_state_dict``."""
        for name in [name for name in self._lasting if name in self._wanted]:
            self.field("", ["ref", name], MISSING)
        for target, state in self._loads:
            target.load_state_dict(self.child(state))

    def child(self, node: Node, present: Any = MISSING) -> Any:
        if not isinstance(node, list):
            return node
        if node[0] == "ref":
            return self._row(node[1], present)
        if node[0] in _NEVER_BUILT and present is not MISSING:
            return present
        return self.build(node, present)

    def data(self, node: Node) -> bytes:
        if isinstance(node, str):
            return super().data(node)
        if node[1] in self._saved["buffers"]:
            return self._saved["buffers"][node[1]]
        return next(
            each[node[1]] for each in self._now.buffers.values() if node[1] in each
        ).tobytes()

    def field(self, name: str, node: Node, present: Any) -> Any:
        """Build an attribute. If that fails, it stays as it is, and is reported."""
        holder = self._name
        try:
            return self.child(node, present)
        except UsageError:
            raise
        except (*_CANNOT_BUILD, StopIteration):
            if not (isinstance(node, list) and node[0] == "fixed"):
                self.failures.append(f"{holder}.{name}" if name else node[1])
            return present
        finally:
            self._name = holder

    def object(self, node: Node, present: Any, target: Any, note: Callable[[Any], Any]) -> Any:
        name = self._name
        if name in self._now.covered and target is not MISSING:
            made = note(target)
        else:
            first = self._first.get(name)
            for label in first if isinstance(first, dict) else ():
                if label[1:] not in node[2]:  # it has been deleted since
                    getattr(target, "__dict__", {}).pop(label[1:], None)
            made = super().object(node, present, target, note)
        if len(node) > 3 and hasattr(made, "load_state_dict"):
            self._loads.append((made, node[3]))
        elif len(node) > 3 and self._saved["gone"] is None:
            self.failures.append(f"{type(made).__name__}.state_dict()")
        return made

    def may_bind(self, owner: Any, name: str) -> bool:
        """Allow only harmless methods, since a stranger's checkpoint must not choose what runs."""
        is_harmless = isinstance(owner, _HARMLESS)
        is_users = self._any_class and kinds.is_plain_class(type(owner))
        return (is_harmless or is_users) and callable(getattr(type(owner), name, None))

    def admit(self, code: Any, method: str = "") -> None:
        """Refuse a stranger's state that names more than the user's code and stock data."""
        module, package = kinds.module_of(code), kinds.package_of(code)
        if method:
            is_harmless = issubclass(code, _HARMLESS)
        elif package == "a2c_ppo_acktr":  # some of our other classes write files
            is_harmless = module == "a2c_ppo_acktr.core.types"
        else:
            is_harmless = is_stock(module)
        if not (is_harmless or package in self._own_packages or self._saved["may_name_any_code"]):
            named = f"{kinds.code_name(code)}.{method}".rstrip(".")
            raise UsageError(
                f"Nothing shows that you wrote this checkpoint, so {self._name or 'its state':.80} "
                f"was not restored: it names {named}, which is not your code. If you trust the "
                "checkpoint, add --trust; in Python, trust=True."
            )

    def _find_stale(self) -> set[str]:
        """Return the rows that differ, and each later object that holds one of them."""
        now, stale = self._now, set[str]()
        waiting = [name for name, row in self._wanted.items() if now.rows.get(name) != row]
        while waiting:
            if (name := waiting.pop()) not in stale:
                stale.add(name)
                waiting += () if name in self._lasting else now.holders.get(name, ())
        return stale

    def _row(self, name: str, present: Any) -> Any:
        if name in self._built:
            return self._built[name]
        if name not in self._wanted:
            return self._live[name]
        target = self._lasting.get(name, MISSING)
        live = self._live.get(name, present) if target is MISSING else target
        if name not in self.stale:
            return live
        node, holder = json.loads(self._wanted[name]), self._name
        if node[0] in _NEVER_BUILT or (name in self._now.covered and node[0] != "object"):
            return self._find(node, name, live)
        if target is MISSING and self._must_stay(name, node, live):
            target = live

        def note(made: Any) -> Any:
            self._built[name] = made
            return made

        self._name = name
        try:
            return note(self.build(node, live, target, note))
        except BaseException:
            self._built.pop(name, None)
            raise
        finally:
            self._name = holder

    def _must_stay(self, name: str, node: Node, live: Any) -> bool:
        """Return whether native code or a library may be holding on to this later object."""
        if node[0] == "object":
            return (
                name in self._now.stock
                or kinds.saves_itself(type(live))
                or hasattr(live, "__del__")
            )
        if type(live) is np.ndarray:
            return live.base is not None and type(live.base) is not np.ndarray
        return isinstance(live, kinds.AnyGenerator) and name in self._now.stock

    def _find(self, node: Node, name: str, live: Any) -> Any:
        """Return the live object that stands for one that cannot be built."""
        if node[0] == "opaque" and name not in self._lasting:
            twins = (each for each, row in self._now.rows.items() if row == self._wanted[name])
            live = self._now.objects.get(next(twins, ""), live)
        if live is MISSING:
            raise KeyError(name)
        if node[0] == "file":
            live.seek(node[2])
        return live
