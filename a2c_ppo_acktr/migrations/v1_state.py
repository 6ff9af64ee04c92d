"""Converts the state of environments, plug-ins and callbacks to the tables of ``state/``.

Format 1 had three forms: the attributes of a stock environment, a table of the user's
environment, and the values of a plug-in.
"""

import json
from typing import Any

from a2c_ppo_acktr.state.nodes import CONTAINERS, Describer, Node, encode
from a2c_ppo_acktr.state.rebuild import decode
from a2c_ppo_acktr.state.snapshot import outline

State = dict[str, Any]


def convert_state(checkpoint: State) -> None:
    if "trainer" not in checkpoint:
        return
    config, first = checkpoint["config"], checkpoint["trainer"]
    start = bool(config["gail"]) + bool(config["clip_rewards"])  # of the user's transforms
    for trainer in (first, *first.get("other_ranks", ())):
        _convert_envs(trainer["envs"])
        for learner in trainer["learners"].values():
            _convert_learner(learner, slice(start, start + len(config["reward_transform"])))
    for callback in checkpoint["callbacks"]:
        state = [_value(callback["state"])] if "state" in callback else []
        callback["table"] = _table({"0": ["object", "", {}, *state]})
        if not state and callback.get("has_changed", True):
            callback["table"]["unread"] = [[callback["name"], "unread", "unsaved state", False]]
    checkpoint["code"] = {}  # today's fingerprints are made in another way
    checkpoint["has_own_loop"] = False


def _table(roots: State, rows: State | None = None, start: State | None = None) -> State:
    changed = json.dumps({name: json.dumps(x) for name, x in ((rows or {}) | roots).items()})
    facts: State = {"gone": None, "buffers": {}, "unread": [], "may_name_any_code": True}
    return {"roots": list(roots), "start": json.dumps(start or {}), "changed": changed} | facts


def _convert_envs(envs: State) -> None:
    for entry in envs.get("calls", ()):
        entry.append(1)  # how often it was made
    for slot in envs.get("slots", ()):
        envs.setdefault("unrepeatable", None)
        slot["snapshot"] = _environment(slot)
        slot["actions"] = None if slot["actions"] is None else bytes.fromhex(slot["actions"])
        slot |= {"calls_at": [], "streams": None, "infos": {}, "slot_seed": None} | slot
    for batch in envs.get("lanes", [envs] if "env" in envs else []):
        own = batch["own"] = {"streams": None, "shared": None} | batch.get("own", {})
        if "generators" in batch:
            own["streams"] = encode((*decode(own["streams"])[:4], *batch["generators"].values()))
        batch.setdefault("infos", {})
        plain = [{"attributes": text} for text in batch.get("attributes", ())]
        batch["snapshots"] = list(map(_environment, plain + batch.get("snapshots", [])))


def _environment(saved: State) -> State:
    """Convert the table of the outer layers, if there is one, and the attributes of the rest."""
    old = json.loads(saved.get("table", '{"nodes": {}, "changed": [], "bulk": {}}'))
    nodes, changed, rows = old["nodes"], set(old["changed"]), dict[str, Node]()
    roots = {path: _row(old, path, rows) for path in nodes if "." not in path and "[" not in path}
    start = {}
    for path, (kind, name, fields) in roots.items():
        scalars = {key: each for key, each in fields.items() if not isinstance(each, list)}
        constants = {key: each for key, each in scalars.items() if f"{path}.{key}" not in changed}
        start[path] = outline([kind, name, constants])
    holders = json.loads(saved["attributes"])
    for depth in (path for path in holders if "." not in path):
        roots[depth] = _attributes(holders, depth)
    table = _table(roots, rows, start)
    table["unread"] = [
        [path, "unread", text, False]
        for path, (kind, text, _) in nodes.items()
        if kind == "unchecked"
    ]
    if saved.get("opaque") and not saved.get("physics"):
        table["unread"].append([saved["opaque"], "unread", "native state", True])
    return table


def _attributes(holders: State, path: str) -> Node:
    own = dict(holders[path])
    state = [own.pop("state_dict()")] if "state_dict()" in own else []
    fields = {name: ["over", node] for name, node in own.items()}
    for inner in holders:
        parent, _, name = inner.rpartition(".")
        if parent == path:
            fields[name.partition(":")[0]] = ["over", _attributes(holders, inner)]
    return ["object", "", fields, *state]


def _row(old: State, path: str, rows: State) -> Node:
    """Return the node of a path in the old table, and add the rows of its parts to ``rows``."""
    kind, text, labels = old["nodes"][path]

    def part(label: str) -> Node:
        node = _row(old, path + label, rows)
        if not isinstance(node, list) or node[0] in ("ref", "code", "fixed") or label == "[:]":
            return node
        rows[path + label] = node
        return ["ref", path + label]

    parts = {label: part(label) for label in labels}
    fields = {label[1:]: node for label, node in parts.items() if label[0] == "."}
    match kind:
        case "same":
            return ["ref", text.replace("shared ", "shared.", 1)]
        case "data":
            return json.loads(text)
        case "bulk" if path in old["bulk"]:
            return old["bulk"][path]
        case "opaque" if " " not in text and path in old["changed"]:
            return ["code", text]
        case "file":
            return ["file", "a file", int(text)]
        case "view":
            return ["view", fields["base"], *[*json.loads(text), None][:4]]
        case "method" | "partial":
            return [kind, *[text][: kind == "method"], *parts.values()]
        case "function":
            return [kind, "", {name: ["over", ["cell", x]] for name, x in fields.items()}, None]
        case "object":
            return [kind, text, fields]
        case "list" | "tuple" | "dict" if parts.get("[:]", [""])[0] != "fixed":
            return _container(kind, json.loads(text), parts, fields)
    return ["fixed", text]


def _container(kind: str, details: list[Any], parts: State, fields: State) -> Node:
    name, longest, is_its_own_dict = details
    items = [node for label, node in parts.items() if label[0] == "["]
    if "[:]" in parts:
        items = [pair[1] for pair in items[0][1]] if kind == "dict" else items[0][1]
    elif kind == "dict":
        items = [[json.loads(label[1:-1]), x] for label, x in parts.items() if label[0] == "["]
    node = [name if name in CONTAINERS else kind, items, *[longest][: name == "deque"]]
    if "default_factory" in fields:
        node = ["defaultdict", fields.pop("default_factory"), ["dict", items]]
    return (
        node
        if name in CONTAINERS
        else ["subclass", name, None if is_its_own_dict else fields, node]
    )


def _convert_learner(learner: State, of_the_user: slice) -> None:
    algorithm, transforms = learner["updater"], learner["rewards"][of_the_user]
    plugins = {str(at): _plugin(each) for at, each in enumerate([algorithm, *transforms])}
    learner["table"] = _table({"policy": ["object", "", {}]} | plugins)
    learner["updater"] = algorithm["optimiser"] if "own" in algorithm else algorithm
    learner["rewards"][of_the_user] = [{} for _ in transforms]


def _plugin(saved: State) -> Node:
    attributes, state = saved.get("attributes", {}), []
    if "own" in saved:  # it had a state_dict, which may have held its base's attributes
        state = [_value(saved["own"])]
        inner = dict(saved["own"][1]).get("attributes") if saved["own"][0] == "dict" else None
        attributes = saved.get("adaptive", {}) | (_unwrapped(inner) if inner else {})
    return ["object", "", {name: _value(each) for name, each in attributes.items()}, *state]


def _unwrapped(saved: Any) -> Any:
    """Undo the second conversion of values that had been converted once already."""
    if not isinstance(saved, list):
        return saved
    if saved[0] == "dict":
        return {key: _unwrapped(each) for key, each in saved[1]}
    return list(map(_unwrapped, saved[1]))


def _value(saved: Any) -> Node:
    """Convert a value that a plug-in held."""
    if not isinstance(saved, list):
        return ["over", Describer().node(saved)[:2]] if hasattr(saved, "numpy") else saved
    kind, data, *details = saved
    match kind:
        case "array" | "number":
            return Describer().node(data.numpy() if kind == "array" else data.numpy()[()])
        case "path":
            return saved
        case "enum":
            return [kind, *details[0].split(":"), _value(data)]
        case "generator":
            return ["over", ["torch.Generator", details[0], _value(data)]]
        case "numpy generator":
            return ["over", ["Generator", _value(data)]]
        case "stateful":
            return ["over", ["object", "", {}, _value(data)]]
        case "object":
            return ["over", [kind, details[0], {name: _value(each) for name, each in data[1]}]]
        case "named tuple":
            return ["record", *details[0].split(":"), ["tuple", list(map(_value, data))]]
        case "list" | "tuple" | "set" | "deque":
            return [kind, list(map(_value, data)), *details]
        case "dict":
            name, pairs = details[0].partition(":")[2], [list(map(_value, x)) for x in data]
            if details[1]:
                factory = ["fixed", ""] if "<" in details[1] else ["code", details[1]]
                return ["defaultdict", factory, ["dict", pairs]]
            return [name if name in ("Counter", "OrderedDict") else "dict", pairs]
    return ["fixed", "a function or a handle"]
