"""``run.json``: what was run, where, and what has happened to it since."""

import dataclasses
import platform
import subprocess
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from a2c_ppo_acktr import __version__
from a2c_ppo_acktr.config.schema import Config, stored_settings
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError, naming
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.core.machine import processor_model, processor_name, usable_cores
from a2c_ppo_acktr.core.secrets import HIDDEN, recorded_command, replace_secrets
from a2c_ppo_acktr.migrations import FORMAT_VERSION, migrate
from a2c_ppo_acktr.runs.files import write_json
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.secrets import secrets_beside
from a2c_ppo_acktr.runs.trust import mark_untrusted, signatures

CONSENTS = ("drop_callbacks", "trust")  # they hold for one command, so no file can give them
_PACKAGES = (
    *("torch", "numpy", "scipy", "llvmlite", "gymnasium", "mujoco", "ale-py", "envpool"),
    *("motrixsim-core", "magent2", "pettingzoo"),
)


def new_manifest(config: Config, requested_env_name: str, workers: int) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "id": uuid.uuid4().hex,
        "config": stored_settings(config),
        "signatures": signatures(config),
        "requested_env_name": requested_env_name,
        **describe_process(config, workers),
        "driven_by_script": False,
        "final_updates": [],
        "resumes": [],
    }


def describe_process(config: Config, workers: int) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": recorded_command(),
        "versions": package_versions(),
        "git_commit": _git_commit(),
        "hardware": describe_hardware(config.device),
        "threads": config.num_threads,
        "workers": workers,
        "ranks": distributed.world_size(),
    }


def record_repeatability(folder: RunFolder, manifest: dict[str, Any], reason: str | None) -> None:
    """Record whether the environment repeats. If it does not, no resume of it was exact."""
    reason = reason or manifest.get("unrepeatable_because")
    facts = {"repeatable": not reason, "unrepeatable_because": reason}
    inexact = [each for each in manifest["resumes"] if reason and each["exact"] is not False]
    for resume in inexact:
        resume |= {"exact": False, "inexact_because": [reason]}
    if inexact or not facts.items() <= manifest.items():
        manifest |= facts
        write_json(folder.manifest, manifest)


def record_own_loop(folder: RunFolder, manifest: dict[str, Any]) -> None:
    """What a script does to the environments is in no setting, so only it can repeat the run."""
    if not manifest["driven_by_script"]:
        manifest["driven_by_script"] = True
        write_json(folder.manifest, manifest)


def read_manifest(folder: RunFolder) -> tuple[dict[str, Any], Config]:
    if not folder.manifest.is_file():
        raise UsageError(f"{folder.path} is not a run folder: it has no {folder.manifest.name}.")
    manifest = migrate(read_json(folder.manifest), "run", folder.manifest)
    if not isinstance(resumes := manifest.get("resumes") or [], list):
        raise UsageError(f"{folder.manifest}: resumes must be a list. Restore or remove it.")
    return manifest | {"resumes": resumes}, stored_config(manifest, str(folder.manifest))


def stored_config(data: dict[str, Any], source: str) -> Config:
    """Return the settings that were read from ``source``, with the run's secrets put back.

    Unless this user signed them, the names of code in them cannot be looked up without ``trust``.
    """
    settings = data["config"]
    if unknown := settings.keys() - {field.name for field in dataclasses.fields(Config)}:
        raise UsageError(
            f"{source} has settings that this version does not know: {', '.join(sorted(unknown))}. "
            "Please upgrade a2c-ppo-acktr."
        )
    secrets = secrets_beside(Path(source)) if HIDDEN in str(settings) else {}
    settings = replace_secrets(settings, secrets.get)
    settings = mark_untrusted(settings, data.get("signatures"), source)
    settings.update(dict.fromkeys(CONSENTS, False))
    with naming(source):
        return Config(**settings)


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "a2c-ppo-acktr": __version__}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def describe_hardware(device: str) -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cpu": processor_name(),
        # Virtual machines give one name to processors that round differently.
        "cpu_model": processor_model(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
    }


def lasting_resumes(manifest: dict[str, Any], env_steps: int) -> list[dict[str, Any]]:
    """Not those whose work was lost, because the next began from the same checkpoint or before."""
    lasting: list[dict[str, Any]] = []
    for resume in reversed(manifest["resumes"]):
        if resume["env_steps"] < (lasting[0]["env_steps"] if lasting else env_steps):
            lasting.insert(0, resume)
    return lasting


def machine_facts(process: dict[str, Any]) -> dict[str, Any]:
    return {**process["versions"], **process["hardware"]}


def machine_changes(
    manifest: dict[str, Any], env_steps: int, now: dict[str, Any], is_portable: bool = False
) -> list[str]:
    """Say how this process differs from those that trained the checkpoint at ``env_steps``."""
    resumes = lasting_resumes(manifest, env_steps)
    first_lasted_until = resumes[0]["env_steps"] if resumes else env_steps
    processes = [manifest, *resumes] if first_lasted_until else resumes
    changes = (
        change for then in reversed(processes) for change in _differences(then, now, is_portable)
    )
    return list(dict.fromkeys(changes))


def _has_avx2(process: dict[str, Any]) -> bool:
    """Torch draws the same normal numbers on all such processors, and others elsewhere."""
    return process["hardware"].get("cpu_instructions") in ("AVX2", "AVX512")


def processor_changes(then: dict[str, Any], now: dict[str, Any], is_portable: bool) -> list[str]:
    """Say how two processes' processors differ, unless the run rounds the same on both."""
    if is_portable and _has_avx2(then) and _has_avx2(now):
        return []
    return _changed_facts(then, now, ("cpu", "cpu_model", "cpu_instructions"))


def _changed_facts(then: dict[str, Any], now: dict[str, Any], names: Iterable[str]) -> list[str]:
    old, new = machine_facts(then), machine_facts(now)
    changed = (x for x in names if old.get(x) and new.get(x) and old[x] != new[x])
    return [f"{name} was {old[name]}, and is now {new[name]}" for name in changed]


def _differences(then: dict[str, Any], now: dict[str, Any], is_portable: bool) -> Iterator[str]:
    """What may round otherwise in one process than in another, as far as both recorded it."""
    if engine := then.get("replaced_engine"):
        yield f"the {engine} engine trained it, and today's compiler rounds differently"
    yield from processor_changes(then, now, is_portable)
    yield from _changed_facts(then, now, ("gpu", *_PACKAGES))


def _git_commit() -> str | None:
    """Of the working folder's repository, marked ``-dirty`` if it has changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.TimeoutExpired):
        described = subprocess.run(command, capture_output=True, text=True, timeout=5)
        return described.stdout.strip() or None
    return None
