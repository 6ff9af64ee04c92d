"""What an algorithm's class states about itself: its optimiser, its defaults and its needs.

The classes of ``algo/`` inherit these. They stand apart so that ``Config`` and ``report`` can read
them without importing torch.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from a2c_ppo_acktr.config.fields import names_of
from a2c_ppo_acktr.config.sections import ACKTRSettings, PPOSettings, Settings
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.plugins import load_reference

_OF_OPTIMISERS = frozenset({"optimiser", "weight_decay", "eps", "max_grad_norm"})
_OF_PASSES = frozenset({"ppo_epoch", "num_mini_batch", "minibatch_size"})
_OF_ADVANTAGES = frozenset({"advantage_norm", "entropy_coef", "value_loss_coef"})


class Traits:
    family: ClassVar[str | None] = None  # the table that it reads in a preset
    optimiser_kind: ClassVar[str] = "adam"
    defaults: ClassVar[Mapping[str, Any]] = {"lr": 7e-4, "advantage_norm": "none"}
    # The settings that it reads, of those that some algorithms do not.
    own_settings: ClassVar[frozenset[str]] = _OF_ADVANTAGES | _OF_OPTIMISERS | _OF_PASSES
    has_keywords: ClassVar[bool] = False  # whether a built-in one takes --algo-kwargs

    @classmethod
    def epochs(cls, config: PPOSettings) -> int:
        return config.ppo_epoch if "ppo_epoch" in cls.own_settings else 1

    @classmethod
    def minibatches(cls, config: PPOSettings) -> int:
        return config.num_mini_batch if "num_mini_batch" in cls.own_settings else 1

    @classmethod
    def refusals(cls, config: Settings) -> Iterator[str]:
        """Yield a sentence for each setting that it cannot train with."""
        yield from ()


class PPOTraits(Traits):
    family = "ppo"
    defaults: ClassVar[Mapping[str, Any]] = {**Traits.defaults, "advantage_norm": "rollout"}
    own_settings = _OF_ADVANTAGES | _OF_OPTIMISERS | names_of(PPOSettings)


class A2CTraits(Traits):
    family = "a2c"
    optimiser_kind = "rmsprop"
    own_settings = _OF_ADVANTAGES | _OF_OPTIMISERS | {"alpha"}


class ACKTRTraits(A2CTraits):
    family = "acktr"
    optimiser_kind = "kfac"
    defaults: ClassVar[Mapping[str, Any]] = {**Traits.defaults, "lr": 0.25}
    own_settings = _OF_ADVANTAGES | names_of(ACKTRSettings)

    @classmethod
    def refusals(cls, config: Settings) -> Iterator[str]:
        if config.recurrent_policy:
            yield (
                "--algo acktr cannot train a --recurrent-policy: K-FAC's factors assume that a "
                "layer's uses are independent, and steps in time are not. Use --algo a2c or ppo."
            )
        if config.distribution == "gsde":
            yield (
                "--algo acktr cannot train --distribution gsde: K-FAC has no curvature for its "
                "matrix of deviations. Use --algo a2c or ppo."
            )
        if config.precision == "bf16":
            yield "--algo acktr needs more digits for its curvature than --precision bf16 has."


class REPPOTraits(Traits):
    family = "reppo"
    has_keywords = True
    own_settings = _OF_OPTIMISERS | _OF_PASSES
    defaults: ClassVar[Mapping[str, Any]] = {
        **{"num_processes": 32, "num_steps": 64, "ppo_epoch": 8, "num_mini_batch": 8},
        **{"lr": 2.5e-3, "lr_schedule": "linear", "eps": 1e-8, "weight_decay": 0.1},
        **{"gamma": 0.995, "use_gae": True, "gae_lambda": 0.9},
        **{"advantage_norm": "none", "normalize_reward": False},  # it scales the rewards itself
        **{"network": "a2c_ppo_acktr.algo.reppo:Network", "hidden_sizes": (128, 128)},
        **{"activation": "silu", "layer_norm": True, "actor_gain": 0.01},
        **{"distribution": "state-std", "state_std_gain": 1.0, "log_std_init": -1.0},
    }


TRAITS: dict[str, type[Traits]] = {
    "a2c": A2CTraits,
    "ppo": PPOTraits,
    "acktr": ACKTRTraits,
    "reppo": REPPOTraits,
}
# The --network that each of them trains by default. None is the stock one.
BUILT_IN_NETWORKS = [each.defaults.get("network") for each in TRAITS.values()]
ALL_OWN_SETTINGS = frozenset().union(*(each.own_settings for each in TRAITS.values()))


def load_traits(algo: str) -> type[Traits]:
    """Return an algorithm's traits, and import its class if it is the user's."""
    if algo in TRAITS:
        return TRAITS[algo]
    kind = load_reference(algo, "--algo")
    if not (isinstance(kind, type) and issubclass(kind, Traits)):
        raise UsageError(
            f"--algo: {algo} must be a subclass of a2c_ppo_acktr.PPO, A2C or Algorithm."
        )
    return kind
