"""Tasks for Stable-Baselines3 to train on, and changes to the files that it saves."""

import base64
import io
import json
import pickle
import zipfile

import numpy as np
import torch
from gymnasium import spaces

from tests.support.envs import Spaces

TASK = "tests.compat.sb3_models:task"
_VECTOR = spaces.Box(-30, 50, (5,))
_SCREEN = spaces.Box(0, 255, (36, 40, 3), np.uint8)
OBSERVATIONS = {
    "vector": _VECTOR,
    "state": spaces.Discrete(6),
    "matrix": spaces.Box(-3, 9, (2, 3)),
    "grid": spaces.Box(0, 255, (6, 7, 3), np.uint8),
    "cells": spaces.Box(-2, 2, (5, 6, 2)),
    "screen": _SCREEN,
    "planes": spaces.Box(0, 255, (2, 36, 40), np.uint8),
    "depth": spaces.Box(0, 5, (1, 36, 36)),
    "keys": spaces.Dict(
        {
            "arm": _VECTOR,
            "far": spaces.Box(-400, 400, (2,)),
            "gear": spaces.Discrete(3),
            "lamps": spaces.MultiBinary(2),
            "modes": spaces.MultiDiscrete([2, 3]),
        }
    ),
    "cameras": spaces.Dict({"eye": _SCREEN, "joints": _VECTOR, "wrist": _SCREEN}),
    "mixed": spaces.Dict({"eye": _SCREEN, "map": spaces.Box(0, 1, (5, 6, 2))}),
}
ACTIONS = {
    "choice": spaces.Discrete(4),
    "choices": spaces.MultiDiscrete([3, 2]),
    "switches": spaces.MultiBinary(3),
    "forces": spaces.Box(-0.4, 0.6, (3,)),
    "stronger": spaces.Box(-2, 2, (3,)),
}


def task(sees="vector", does="choice"):
    return Spaces(OBSERVATIONS[sees], ACTIONS[does])


def edit_zip(path, change):
    """``change(data, weights)`` edits both in place."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data, weights = json.loads(members["data"]), torch.load(io.BytesIO(members["policy.pth"]))
    change(data, weights)
    torch.save(weights, file := io.BytesIO())
    members |= {"data": json.dumps(data), "policy.pth": file.getvalue()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def serialised(value):
    return {":serialized:": base64.b64encode(pickle.dumps(value, 4)).decode()}
