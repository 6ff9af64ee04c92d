"""What an algorithm's class states about itself: its optimiser, its defaults and its needs.

The classes of ``algo/`` inherit these. They stand apart so that ``Config`` and ``report`` can read
them without importing torch.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from a2c_ppo_acktr.config.fields import names_of
from a2c_ppo_acktr.config.sections import ACKTRSettings, PPOSettings, Settings


class Traits:
    optimiser_kind: ClassVar[str] = "adam"
    defaults: ClassVar[Mapping[str, Any]] = {"lr": 7e-4, "advantage_norm": "none"}
    own_settings: ClassVar[frozenset[str]] = frozenset()  # that not every algorithm reads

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
    defaults: ClassVar[Mapping[str, Any]] = {**Traits.defaults, "advantage_norm": "rollout"}
    own_settings = names_of(PPOSettings)


class A2CTraits(Traits):
    optimiser_kind = "rmsprop"
    own_settings = frozenset({"alpha"})


class ACKTRTraits(A2CTraits):
    optimiser_kind = "kfac"
    defaults: ClassVar[Mapping[str, Any]] = {**Traits.defaults, "lr": 0.25}
    own_settings = names_of(ACKTRSettings)

    @classmethod
    def refusals(cls, config: Settings) -> Iterator[str]:
        if config.recurrent_policy:
            yield (
                "--algo acktr cannot train a --recurrent-policy: K-FAC's factors assume that a "
                "layer's uses are independent, and steps in time are not. Use --algo a2c or ppo."
            )
        if config.precision == "bf16":
            yield "--algo acktr needs more digits for its curvature than --precision bf16 has."


TRAITS: dict[str, type[Traits]] = {"a2c": A2CTraits, "ppo": PPOTraits, "acktr": ACKTRTraits}
