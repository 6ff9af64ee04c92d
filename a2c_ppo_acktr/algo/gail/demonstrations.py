"""Finds the demonstrations that a configuration names, in whichever format, and checks them."""

import hashlib
import itertools
from collections.abc import Iterable
from pathlib import Path

import torch

from a2c_ppo_acktr.algo.gail import formats
from a2c_ppo_acktr.algo.gail.recorded import mismatch, read_recording
from a2c_ppo_acktr.config.views import GailConfig
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import GroupSpec, Trajectory
from a2c_ppo_acktr.runs.checkpoints import Damaged, load_plain
from a2c_ppo_acktr.runs.folder import file_name

_MINARI = "minari:"
_HDF5_SIGNATURE = b"\x89HDF"


def load_demonstrations(config: GailConfig, spec: GroupSpec) -> list[Trajectory]:
    """Return the first ``--gail-trajectories`` episodes that have any steps."""
    source = _locate(config)
    try:
        episodes = (each for each in _read(source, spec, config) if len(each.first))
        chosen = list(itertools.islice(episodes, config.gail_trajectories))
    except Exception as error:  # other people's files, through other people's readers
        if isinstance(error, UsageError) and not isinstance(error, Damaged):
            raise
        raise UsageError(
            f"Cannot read demonstrations from {source}: {error}\nThey must be a file from "
            "`a2c-ppo record`, upstream's padded tensors (.pt or HDF5), or a Minari dataset."
        ) from None
    if not chosen:
        raise mismatch(source, "empty, with no steps at all", spec)
    if len(chosen) < config.gail_trajectories:
        warn(f"{source} has only {len(chosen)} episode(s), so all of them are used.")
    for index, episode in enumerate(chosen):
        _check_values(episode, spec, f"Episode {index} of {source}")
    return chosen


def fingerprint(demonstrations: list[Trajectory]) -> str:
    digest = hashlib.sha256()
    for each in demonstrations:
        for tensor in (*each.frames.values(), each.first, each.actions):
            digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _locate(config: GailConfig) -> Path | str:
    """Return a path, or a Minari id."""
    if config.gail_experts and config.gail_experts.startswith(_MINARI):
        return config.gail_experts.removeprefix(_MINARI)
    stem = f"trajs_{file_name(config.env_name.split('-')[0].lower())}"
    names = [f"{config.gail_experts_dir}/{stem}{suffix}" for suffix in (".pt", ".h5")]
    paths = [
        Path(name).expanduser()
        for name in ([config.gail_experts] if config.gail_experts else names)
    ]
    for path in paths:
        if path.exists():
            return path
    raise UsageError(
        f"--gail needs demonstrations, and there is no {' or '.join(map(str, paths))}. Make some "
        "with `a2c-ppo record RUN --out F.pt`, and pass --gail-experts F.pt."
    )


def _read(source: Path | str, spec: GroupSpec, config: GailConfig) -> Iterable[Trajectory]:
    raw: Iterable[formats.RawEpisode]
    if isinstance(source, str) or source.is_dir():
        raw = formats.minari_episodes(source)
    elif _is_hdf5(source):
        raw = formats.hdf5_episodes(source)
    else:
        data = load_plain(source)
        if "format_version" in data:
            return read_recording(data, source, spec, config.env_name)
        raw = formats.padded_episodes(data, source)
    with_steps = (each for each in raw if len(each.rewards))
    return (formats.encode_episode(each, spec, source) for each in with_steps)


def _is_hdf5(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
    except OSError:
        return False  # the other reader says why


def _check_values(episode: Trajectory, spec: GroupSpec, label: str) -> None:
    for name, values in (episode.frames | {"actions": episode.actions}).items():
        bad_steps = (~values.isfinite()).flatten(1).any(1).nonzero()
        if len(bad_steps):
            raise UsageError(
                f"{label} has a NaN or infinite value in its {name} {tuple(values.shape)}, "
                f"at step {int(bad_steps[0])}. Remove that episode, or record it again."
            )
    for column, options in enumerate(spec.actions.choices):
        taken = episode.actions[:, column]
        if not torch.isin(taken, torch.arange(options)).all():
            found = f"actions of shape {tuple(episode.actions.shape[1:])}, out of range"
            raise mismatch(label, found, spec)
