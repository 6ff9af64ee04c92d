"""The kernels are a second copy of the maths. Before a run, they must match the readable one."""

import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.optimiser import trainable
from a2c_ppo_acktr.engines.fused import constants, engine
from a2c_ppo_acktr.engines.fused.trial import SCENES, SLOTS, STEPS, Scene, Trial
from a2c_ppo_acktr.policy.actor_critic import ActorCritic, torch_threads

_TOLERANCE = 2e-5  # of a result's norm
_ROUNDING = 2e-7  # of the norm of the weights, which a small step is lost in
# Rounding may put a row on either side of a kink. That spoils one draw; an edit spoils them all.
_DRAWS = 4
_WIDE_LOG_STD = 25.0  # beyond where anyone would clamp it


def why_unproven(algorithm: Algorithm) -> str | None:
    """Return how the readable code differs from the kernels, or None if they agree.

    For a run that ``why_not_fused`` accepts, before an engine is attached. It works on copies.
    """
    if reason := _foreign_part(algorithm):
        return reason
    engine.announce_compilation()
    with torch.random.fork_rng(devices=[]), torch_threads(1):
        with suppress(Exception), _without_dynamo():
            return _difference(algorithm)
        try:
            return _difference(algorithm)
        except Exception as error:
            return f"the readable code has been changed, and their comparison raised {error!r}"


def _foreign_part(algorithm: Algorithm) -> str | None:
    """Kernels check no bounds, so this comes before they run."""
    for name, value in runpy.run_path(constants.__file__).items():
        if name.isupper() and value != getattr(constants, name):
            return f"{name} has been changed since its kernels were loaded"
    for name, value in vars(algorithm).items():
        if name == "optimiser" or (callable(value) and hasattr(type(algorithm), name)):
            return f"the algorithm's {name} has been replaced"
    return None if _is_two_mlps(algorithm.policy) else "the network is not two plain MLPs"


def _is_two_mlps(policy: ActorCritic) -> bool:
    width = {
        private: sum(
            policy.scaler.shape(p)[0] for p in policy.spec.parts if p.critic_only == private
        )
        for private in (False, True)
    }
    towers: dict[str, tuple[Any, int, int]] = {
        "actor": (policy.actor, width[False], policy.layout.outputs),
        "critic": (policy.critic, width[False] + width[True], 1),
    }
    expected: list[tuple[str, tuple[int, ...]]] = []
    if policy.layout.continuous:
        expected.append(("log_std", (policy.layout.continuous,)))
    activations: set[type] = set()
    for name, (tower, inputs, outputs) in towers.items():
        if type(tower) is not nn.Sequential or len(tower) != len(towers["actor"][0]):
            return False
        layers: list[Any] = list(tower)
        if len(layers) % 2 == 0 or any(type(each) is not nn.Linear for each in layers[::2]):
            return False
        activations |= set(map(type, layers[1::2]))
        widths = [inputs, *(each.out_features for each in layers[:-1:2]), outputs]
        for index, (below, above) in enumerate(pairwise(widths)):
            layer = f"{name}.{2 * index}"
            expected += [(f"{layer}.weight", (above, below)), (f"{layer}.bias", (above,))]
    found = [(name, tuple(each.shape)) for name, each in trainable(policy).items()]
    return found == expected and activations in (set(), {nn.Tanh}, {nn.ReLU})


def _difference(algorithm: Algorithm) -> str | None:
    untouched = torch.get_rng_state()
    found = None
    for scene in SCENES:
        for seed in range(_DRAWS):
            if not (found := next(_disagreements(algorithm, scene, seed), None)):
                break
        else:
            break
    found = found or _added_term(algorithm)
    if not found and not torch.get_rng_state().equal(untouched):
        found = "the random numbers that it draws"
    return found and f"the readable code has been changed, and differs from its kernels in {found}"


def _disagreements(algorithm: Algorithm, scene: Scene, seed: int) -> Iterator[str]:
    readable, fused = Trial(algorithm, scene, seed), Trial(algorithm, scene, seed)
    fused.actor = actor = engine.FusedActor(fused.policy, fused.storage)
    fused.scaling = engine.FusedReturnScaling(actor, fused.scaling.gamma)
    engine.FusedUpdate(fused.algorithm, actor, second_thread=False)
    # A log-probability is a sum over the action's columns, and its rounding grows with them.
    tolerance = _TOLERANCE * max(1, readable.policy.layout.width / 8)
    results = (dict(_results(each, scene)) for each in (readable, fused))
    expected, got = results
    for name in expected | got:
        if name not in expected or name not in got:
            yield name
        else:
            (wanted, slack), (found, _) = expected[name], got[name]
            if not (found - wanted).norm() <= tolerance * (wanted.norm() + slack):
                yield name


def _results(trial: Trial, scene: Scene) -> Iterator[tuple[str, tuple[Tensor, float]]]:
    """Yield each result's name, its numbers, and a norm to allow for beside their own."""
    storage, policy = trial.storage, trial.policy
    trial.load_past()
    for step in range(STEPS):
        trial.actor.act(step, slice(0, SLOTS))
    yield "the actions", (_flat(storage.actions), 0)
    yield "their log-probabilities", (_flat(storage.log_probs), 1)

    rewards = storage.rewards.clone()
    metrics = dict(trial.scaling.apply())
    yield "the scaled rewards", (_flat(storage.rewards), 0)
    yield "the discounted sums of rewards", (_flat(trial.scaling.sums), 0)
    for name, moment in trial.scaling.moments.state_dict().items():
        yield f"the {name} of those sums", (_flat(moment), 0)
    storage.rewards.copy_(rewards)

    trial.drift()
    before = {name: _flat(part) for name, part in _by_tower(trainable(policy)).items()}
    metrics |= trial.algorithm.update(scene.progress)
    yield "the returns", (_flat(storage.returns), 0)
    yield "the advantages", (_flat(storage.advantages), 0)
    for name, value in metrics.items():
        yield f"the metric {name}", (torch.tensor(float(value)).double(), 1)
    for moment, tensors in trial.algorithm.state_dict()["moments"].items():
        for name, part in _by_tower(tensors).items():
            yield f"the {name}'s gradient or its {moment}", (_flat(part), 0)
    for name, part in _by_tower(trainable(policy)).items():
        lost = float(before[name].norm()) * _ROUNDING / _TOLERANCE
        yield f"the {name}'s step", (_flat(part) - before[name], lost)

    trial.actor.refresh_statistics()
    for name, buffer in policy.named_buffers():
        yield f"the observations' statistics ({name})", (_flat(buffer), 0)


def _added_term(algorithm: Algorithm) -> str | None:
    """Silence the stock terms. Whatever then moves a weight was added, however small it is."""
    trial = Trial(algorithm, SCENES[0], 0)
    readable, policy = trial.algorithm, trial.policy
    trial.storage.rewards.zero_()
    trial.scaling.apply()
    if trial.storage.rewards.any():
        return "a term that is added to the rewards"
    readable.schedule(SCENES[0].progress)
    readable.lr, readable.value_loss_coef, readable.entropy_coef = 1e9, 0.0, 0.0
    for step in range(STEPS):
        trial.actor.act(step, slice(0, SLOTS))
    before = _flat(trainable(policy))
    readable.epoch()
    moments = readable.state_dict()["moments"]
    if not _flat(trainable(policy)).equal(before) or _flat(moments).any():
        return "a term that is added to the loss or to the optimiser's step"
    return "a limit on the standard deviation" if _limits_log_std(trial) else None


@torch.no_grad()
def _limits_log_std(trial: Trial) -> bool:
    """A Gaussian's entropy rises one for one with each log standard deviation."""
    policy, entropies = trial.policy, []
    if not policy.layout.continuous:
        return False
    inputs = trial.storage.inputs(torch.arange(SLOTS))
    for log_std in (-_WIDE_LOG_STD, _WIDE_LOG_STD):
        policy.log_std.fill_(log_std)
        entropies.append(policy.evaluate(inputs, trial.storage.actions[0]).entropy)
    rise = (entropies[1] - entropies[0]) / (2 * _WIDE_LOG_STD * policy.layout.continuous)
    return not (rise - 1).abs().max() <= _TOLERANCE


def _by_tower(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    critic = {name: each for name, each in tensors.items() if name.startswith("critic.")}
    return {"actor": {n: each for n, each in tensors.items() if n not in critic}, "critic": critic}


def _flat(tensors: Tensor | Mapping[str, Any]) -> Tensor:
    """A copy, in float64."""
    if isinstance(tensors, Tensor):
        return tensors.detach().flatten().to(torch.float64, copy=True)
    return torch.cat([_flat(each) for each in tensors.values()])


@contextmanager
def _without_dynamo() -> Iterator[None]:
    """Torch's optimisers import its compiler just to opt out of it, which takes seconds."""
    if "torch._dynamo" in sys.modules:
        yield
        return
    opted_out = []

    def disable(function: Any, *_: Any, **__: Any) -> Any:
        opted_out.append(function)
        return function

    stand_in: Any = SimpleNamespace(disable=disable, graph_break=lambda: None)
    sys.modules["torch._dynamo"] = vars(torch)["_dynamo"] = stand_in
    try:
        yield
    finally:
        del sys.modules["torch._dynamo"], vars(torch)["_dynamo"]
        for function in opted_out:  # torch keeps the answer there
            vars(function).pop("__dynamo_disable", None)
