"""Trains a run again from its ``run.json``, and compares the weights."""

import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from a2c_ppo_acktr.analysis.settings import DEFAULTS
from a2c_ppo_acktr.config.files import override
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.runs.checkpoints import Checkpoints
from a2c_ppo_acktr.runs.folder import RunFolder, require_writable
from a2c_ppo_acktr.runs.manifest import (
    describe_process,
    lasting_resumes,
    machine_facts,
    processor_changes,
    read_manifest,
    stored_config,
)
from a2c_ppo_acktr.runs.policies import checkpoint_sha256
from a2c_ppo_acktr.training.plugins import fingerprint_label
from a2c_ppo_acktr.training.run import train_until
from a2c_ppo_acktr.training.summary import read_summary

# None of these changes the weights. The first would write outside the new folder.
_QUIET = {
    **{"save_dir": "", "tensorboard": False, "tracker": (), "overwrite": False},
    **{"best_by": None, "stop_at": None},  # it stops where the run did
}
_UNEVALUATED = {
    name: DEFAULTS[name] for name in ("eval_interval", "eval_episodes", "eval_env_kwargs")
}


@dataclass(frozen=True)
class Reproduction:
    env_steps: int
    original_sha256: str
    reproduced_sha256: str | None
    differences: dict[str, tuple[Any, Any]]  # then, now
    obstacles: list[str]

    @property
    def match(self) -> bool:
        return self.original_sha256 == self.reproduced_sha256


class _Segment(NamedTuple):
    """A stretch of training that one process could have done."""

    config: Config
    until: int


def reproduce(run: str, out: str | None, settings: Mapping[str, Any]) -> Reproduction | None:
    """Train the run again, and compare. Return None on all ranks but the first."""
    folder = RunFolder(run)
    manifest, config = read_manifest(folder)
    if "imported_from" in manifest:
        raise UsageError(f"{folder.path} holds an imported policy, with no training to repeat.")
    _require_ranks(manifest["ranks"], folder)
    if out:
        _require_own_folder(RunFolder(out), folder)
    env_steps, sha256 = _target(folder)
    resumes = lasting_resumes(manifest, env_steps)
    segments = _segments(folder, manifest, resumes, env_steps)
    obstacles = [*_reasons(segments, settings), *_reasons_in([manifest, *resumes], config)]
    here = describe_process(override(config, {"device": "cpu"}), 0)
    is_portable = bool((original := read_summary(folder)) and original.is_portable)
    if others := processor_changes(manifest, here, is_portable):
        obstacles.append(f"this processor may round the run otherwise: {others[0]}.")
    for reason in obstacles:
        warn(f"A match cannot be expected: {reason}")
    with ExitStack() as stack:
        log_dir = out or stack.enter_context(tempfile.TemporaryDirectory(prefix="reproduce-"))
        for index, (staged, until) in enumerate(segments):
            own = _QUIET | {"log_dir": log_dir, "resume": index > 0}
            own |= {} if staged.callback else _UNEVALUATED  # a callback may act on evaluations
            summary = train_until(override(staged, own | dict(settings)), until)
        if distributed.launched()[0]:
            return None
        again = read_json(RunFolder(log_dir).manifest)
    differences = _differences([manifest, *resumes], again)
    return Reproduction(env_steps, sha256, summary.weights_sha256, differences, obstacles)


def _require_ranks(count: int, folder: RunFolder) -> None:
    if distributed.launched()[1] == count:
        return
    if count == 1:
        raise UsageError(f"{folder.path} was trained by one process. Leave out torchrun.")
    raise UsageError(
        f"{folder.path} was trained by {count} ranks, and needs as many again: torchrun "
        f"--nproc-per-node {count} -m a2c_ppo_acktr reproduce {shlex.quote(str(folder.path))}"
    )


def _require_own_folder(out: RunFolder, original: RunFolder) -> None:
    if out.path.resolve().is_relative_to(original.path.resolve()):
        raise UsageError(f"--out {out.path} is in the run itself. Choose another folder.")
    if found := out.run_files():
        raise UsageError(
            f"--out {out.path} already holds a run ({found[0].name}). Choose another folder."
        )
    require_writable(out.path, "--out")


def _target(folder: RunFolder) -> tuple[int, str]:
    """Return the steps that the run took, and the hash of its weights there."""
    summary = read_json(folder.summary, missing_ok=True)
    if summary.get("weights_sha256"):
        return summary["env_steps"], summary["weights_sha256"]
    saved = Checkpoints(folder.checkpoints).latest()
    if saved is None:
        raise UsageError(
            f"{folder.path} has neither a hash in summary.json nor a checkpoint, so there is "
            "nothing to compare with. Resume it first."
        )
    env_steps = saved["trainer"]["env_steps"]
    warn(f"The run has no final weights. Comparing with its checkpoint at {env_steps:,} steps.")
    return env_steps, checkpoint_sha256(saved)


def _segments(
    folder: RunFolder, manifest: dict[str, Any], lasting: list[dict[str, Any]], env_steps: int
) -> list[_Segment]:
    """Cut the training at each resume that extended the run or changed its rounding."""
    cuts, resumes = [(manifest["config"], env_steps)], manifest["resumes"]
    for resume in reversed(resumes):
        before = cuts[0][0] | {name: old for name, (old, _) in resume["changes"].items()}
        if resume in lasting:
            if resume["env_steps"] and not resume["exact"]:
                cuts.insert(0, (before, resume["env_steps"]))
        elif resume is resumes[-1]:  # run.json has its settings, though no weights came of them
            cuts[0] = (before, env_steps)
    return [
        _Segment(stored_config(manifest | {"config": settings}, str(folder.path)), until)
        for settings, until in cuts
    ]


def _reasons(segments: list[_Segment], settings: Mapping[str, Any]) -> Iterator[str]:
    configs = [segment.config for segment in segments]
    device = settings.get("device")
    if device and (other := {config.device for config in configs} - {device}):
        yield f"the run was on {min(other)}, and --device {device} may round otherwise."
    if any(c.device.startswith("cuda") and not c.cuda_deterministic for c in configs):
        yield "the run was on a GPU without --cuda-deterministic."


def _reasons_in(processes: list[dict[str, Any]], config: Config) -> Iterator[str]:
    for engine in {each.get("replaced_engine") for each in processes} - {None}:
        yield f"the {engine} engine trained it, and today's compiler rounds differently."
    if reason := processes[0].get("unrepeatable_because"):
        yield f"{reason.rstrip('.')}."
    if processes[0]["driven_by_script"]:
        yield "a script's own loop reached into the environments. Run that script again."
    ran = dict.fromkeys(name for each in processes for name in each["callbacks"])
    if len(ran) > len(config.callback):
        given = [name for name in ran if name not in config.callback]
        yield f"a script gave the run {', '.join(given)}, and only --callback can be repeated."


def _differences(processes: list[dict[str, Any]], again: dict[str, Any]) -> dict[str, Any]:
    def facts(process: dict[str, Any]) -> dict[str, Any]:
        code = {"git_commit": process.get("git_commit")}
        code |= {fingerprint_label(name): each for name, each in process["code"].items()}
        return machine_facts(process) | code

    now, earlier = facts(again), [facts(process) for process in processes]
    differences = {}
    if (source := processes[0].get("init_from_sha256")) != again.get("init_from_sha256"):
        differences["weights of --init-from"] = (source, again.get("init_from_sha256"))
    for name in dict.fromkeys(name for each in (*earlier, now) for name in each):
        values = list(dict.fromkeys(each.get(name) for each in earlier))
        if values != [now.get(name)]:
            then = values[0] if len(values) == 1 else " and ".join(map(str, values))
            differences[name] = (then, now.get(name))
    return differences
