"""Other people's demonstrations: upstream's padded arrays, and Minari datasets."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from a2c_ppo_acktr.algo.gail.recorded import mismatch
from a2c_ppo_acktr.core.errors import UsageError, missing_extra, warn
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.core.types import GroupSpec, Trajectory
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.observations import BadValue, ObservationCodec
from a2c_ppo_acktr.envs.spaces import assemble, leaves, pick

# Observations, actions, rewards and lengths, in the .pt form and in the HDF5 one.
_PADDED_NAMES = (
    ("states", "actions", "rewards", "lengths"),
    ("obs_B_T_Do", "a_B_T_Da", "r_B_T", "len_B"),
)


class RawEpisode(NamedTuple):
    """An episode that is nested like the spaces. Every leaf is ``[steps, ...]``."""

    observations: Any
    actions: Any
    rewards: np.ndarray


def padded_episodes(arrays: Mapping[str, Any], path: Path) -> Iterator[RawEpisode]:
    names = next((names for names in _PADDED_NAMES if all(name in arrays for name in names)), None)
    if names is None:
        raise UsageError(
            f"{path} holds {sorted(map(str, arrays))}, but demonstrations need "
            f"{' or '.join(map(str, map(list, _PADDED_NAMES)))}."
        )
    *columns, lengths = (_as_array(arrays[name]) for name in names)
    lengths = lengths.ravel()
    for name, column in zip(names, columns, strict=False):
        fits = column.ndim >= 2 and len(column) == len(lengths)
        if not fits or not np.isin(lengths, range(column.shape[1] + 1)).all():
            raise UsageError(
                f"{path}: {name} has shape {column.shape}, but must be [episodes, steps, ...] "
                f"for the lengths {lengths[:8].tolist()}."
            )
    for index, length in enumerate(lengths.astype(int).tolist()):
        yield RawEpisode(*(column[index, :length] for column in columns))


def hdf5_episodes(path: Path) -> list[RawEpisode]:
    try:
        import h5py
    except ImportError:
        raise missing_extra(f"Reading {path}", "demonstrations") from None
    try:
        with h5py.File(path, "r") as file:
            return list(padded_episodes(file, path))
    except OSError as error:
        raise UsageError(f"{path} is not a whole HDF5 file: {error}") from None


def minari_episodes(source: str | Path) -> Iterator[RawEpisode]:
    """Read a dataset from its folder, or by its id under ``MINARI_DATASETS_PATH``."""
    try:
        import minari
        from minari.dataset.minari_storage import is_image_space
    except ImportError:
        raise missing_extra(f"Reading the Minari dataset {source}", "demonstrations") from None
    folder = minari.storage.get_dataset_path(source) if isinstance(source, str) else source
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").is_file():
        raise UsageError(f"There is no Minari dataset in {folder}. Download or record it first.")
    # Without them Minari would build the environment, and so run whatever the file names.
    metadata = read_json(folder / "metadata.json")
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise UsageError(f"{folder / 'metadata.json'} lacks its spaces. Save the dataset again.")
    dataset = minari.MinariDataset(folder)
    spaces = (space for _, space in leaves(dataset.observation_space))
    if metadata.get("jpeg_encoding", True) and any(map(is_image_space, spaces)):
        warn(
            f"The images in {folder} are JPEGs, and the discriminator can tell them from the "
            "policy's by that alone. Save the dataset again with jpeg_encoding=False."
        )
    for episode in dataset.iterate_episodes():
        yield RawEpisode(episode.observations, episode.actions, episode.rewards)


def encode_episode(episode: RawEpisode, spec: GroupSpec, source: object) -> Trajectory:
    """Bring an episode into the storage's form, as a live environment's steps would be."""
    steps = len(episode.rewards)
    try:
        observations = _leaf_arrays(episode.observations, spec.observation_space, steps)
        actions = _leaf_arrays(episode.actions, spec.action_space, steps)
    except (KeyError, IndexError, TypeError, ValueError):
        found = f"observations {_shapes(episode.observations)}, actions {_shapes(episode.actions)}"
        raise mismatch(source, found, spec) from None
    frames = {part.name: np.zeros((steps, *part.shape), part.dtype) for part in spec.parts}
    write = ObservationCodec(spec.observation_space, spec.reading).writer(frames)
    try:
        for step in range(steps):
            write(step, assemble(spec.observation_space, (leaf[step] for leaf in observations)))
    except BadValue as error:
        raise UsageError(f"In {source}, the environment {error}. Record it again.") from None
    return Trajectory(
        frames={name: torch.from_numpy(array) for name, array in frames.items()},
        first=torch.arange(steps) == 0,
        actions=torch.from_numpy(ActionCodec(spec.action_space).encode(actions)),
        rewards=torch.tensor(episode.rewards, dtype=torch.float32),
    )


def _as_array(value: Any) -> np.ndarray:
    return np.atleast_1d(value.detach().numpy() if isinstance(value, torch.Tensor) else value[:])


def _leaf_arrays(nested: Any, space: Any, steps: int) -> list[np.ndarray]:
    """Return each leaf as ``[steps, *shape]``.

    Minari has one observation more than steps, and upstream gives scalars an axis.
    """
    arrays = []
    for path, leaf in leaves(space):
        array, shape = np.asarray(pick(nested, path))[:steps], leaf.shape or ()
        if array.shape[1:] != shape and math.prod(shape) != 1:
            raise ValueError("another shape")
        arrays.append(array.reshape(steps, *shape))
    return arrays


def _shapes(nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _shapes(value) for key, value in nested.items()}
    return tuple(map(_shapes, nested)) if isinstance(nested, tuple) else np.shape(nested)[1:]
