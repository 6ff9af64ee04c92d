"""Walks nested Gymnasium spaces, and writes them as plain data."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import GroupSpec

Path = tuple[str | int, ...]


def leaves(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, spaces.Space[Any]]]:
    """Yield every space that is not a Dict or a Tuple, with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from leaves(child, (*path, key))
    else:
        yield path, space


def assemble(space: spaces.Space[Any], values: Iterator[Any]) -> Any:
    """Build a member of a nested space from its leaves' values, in the order of ``leaves``."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, values) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, values) for child in space)
    return next(values)


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def path_name(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def space_to_data(space: spaces.Space[Any]) -> dict[str, Any]:
    """Describe a supported space with lists, numbers and text alone."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "items": [[k, space_to_data(v)] for k, v in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "items": [space_to_data(child) for child in space]}
    if isinstance(space, spaces.Sequence):
        item = space_to_data(space.feature_space)
        return {"kind": "Sequence", "item": item, "stack": space.stack}
    data: dict[str, Any] = {"dtype": str(space.dtype), "shape": list(map(int, space.shape or ()))}
    if isinstance(space, spaces.Box):
        return data | {"kind": "Box", "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.Discrete):
        return data | {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        counts, starts = space.nvec.tolist(), space.start.tolist()
        return data | {"kind": "MultiDiscrete", "n": counts, "start": starts}
    if isinstance(space, spaces.MultiBinary):
        return data | {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    return {"kind": "Text"}


def space_from_data(data: dict[str, Any]) -> spaces.Space[Any]:
    match data["kind"]:
        case "Dict":
            return spaces.Dict([(key, space_from_data(child)) for key, child in data["items"]])
        case "Tuple":
            return spaces.Tuple(map(space_from_data, data["items"]))
        case "Sequence":
            return spaces.Sequence(space_from_data(data["item"]), stack=data["stack"])
        case "Box":
            low, high = (
                np.full(data["shape"], data[end], data["dtype"]) for end in ("low", "high")
            )
            return spaces.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
    return spaces.Text(1)  # a placeholder: the policy never sees text


def _bound(bound: np.ndarray) -> Any:
    """Return one number if all agree, which keeps an image's description small."""
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def form_of(space: spaces.Space[Any]) -> list[Any]:
    """Return what gives a member's numbers their meaning, which is not its bounds or dtype."""
    described = ((path, space_to_data(leaf)) for path, leaf in leaves(space))
    return [
        (path, data["kind"], data.get("n"), data.get("start"), math.prod(data.get("shape", ())))
        for path, data in described
    ]


def _form(spec: GroupSpec) -> tuple[Any, ...]:
    return spec.parts, spec.actions, form_of(spec.observation_space), form_of(spec.action_space)


def require_same_spaces(trained_on: GroupSpec, found: GroupSpec, env_name: str) -> None:
    """Refuse an environment whose observations or actions a policy could not take or give."""
    if _form(trained_on) != _form(found):
        lines = [
            f"  {label}: observations {spec.observation_space}, actions {spec.action_space}"
            + (", masked" if spec.actions.masked else "")
            for label, spec in (("the policy", trained_on), (env_name, found))
        ]
        raise UsageError("\n".join([f"The policy does not fit {env_name}.", *lines]))
