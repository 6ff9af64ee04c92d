"""Which settings a run does not read, and why. None is dropped in silence."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from inspect import isfunction

from a2c_ppo_acktr.config import sections
from a2c_ppo_acktr.config.algorithms import ALL_OWN_SETTINGS
from a2c_ppo_acktr.config.fields import flag, names_of
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import GroupSpec

_DEFAULTS: dict[str, object] = {
    field.name: {} if field.default is dataclasses.MISSING else field.default
    for field in dataclasses.fields(Config)
}
NAMED: ContextVar[Collection[str]] = ContextVar("named", default=())  # on the command line
_Rule = tuple[Iterable[str], object, str]  # settings; whether they count; when they do not


def unused_settings(config: Config, specs: Collection[GroupSpec]) -> dict[str, str]:
    """Return each setting that a resolved ``config`` leaves unread, with the reason.

    The reason completes the sentence "It has no effect ...".
    """
    rules = (*_by_settings(config), *_by_spaces(config, specs))
    return {name: why for names, counts, why in rules[::-1] if not counts for name in names}


def warn_of_unused(requested: Config, unused: dict[str, str]) -> None:
    """Warn of the unused settings that the user named, or that differ from their default."""
    by_reason: dict[str, list[str]] = {}
    for name, default in _DEFAULTS.items():
        value = getattr(requested, name)
        is_chosen = bool(value) if default == {} else value != default
        is_named = name in NAMED.get() and value is not False and value is not None
        if name in unused and (is_chosen or is_named) and name not in requested.automatic:
            by_reason.setdefault(unused[name], []).append(flag("no_" * (value is False) + name))
    for reason, flags in by_reason.items():
        warn(f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}.")


def _by_settings(c: Config) -> Iterator[_Rule]:
    rmsprop = (c.optimiser or c.traits.optimiser_kind) == "rmsprop"
    yield ["alpha"], rmsprop, "without RMSprop. Add --optimiser rmsprop, or use --algo a2c"
    others = ALL_OWN_SETTINGS - c.traits.own_settings - {"alpha"} - ({"eps"} if c.gail else set())
    others -= _names_in_own_code(c.traits)
    yield others, False, f"with --algo {c.algo}. Choose another, or leave that out"
    yield ["algo_kwargs"], c.takes_algo_kwargs, f"with --algo {c.algo}, which takes no keywords"
    yield ["target_kl", "recompute_advantages"], c.ppo_epoch > 1, "with one --ppo-epoch. Raise it"
    yield ["gae_lambda"], c.use_gae, "without --use-gae. Add it"
    yield ["desired_kl"], c.lr_schedule == "adaptive", "without --lr-schedule adaptive. Add it"
    yield ["num_mini_batch"], not c.minibatch_size, "beside --minibatch-size. Keep one"
    yield names_of(sections.GailSettings) - {"gail"}, c.gail, "without --gail. Add it"
    yield ["gail_experts_dir"], not c.gail_experts, "beside --gail-experts. Keep one"
    yield ["sde_sample_freq"], c.distribution == "gsde", "without --distribution gsde. Add it"
    yield ["state_std_gain"], c.distribution == "state-std", "without --distribution state-std"
    yield ["reset_log_std"], c.init_from, "without --init-from"
    yield ["log_std_init"], c.reset_log_std or not c.init_from, "without --reset-log-std. Add it"
    yield ["actor_gain"], not c.init_from, "on the weights of --init-from"
    for name in ("network", "reward_transform", "callback"):
        yield [f"{name}_kwargs"], getattr(c, name), f"without {flag(name)}"
    evaluation = ["eval_episodes", "eval_env_kwargs"]
    yield evaluation, c.eval_interval, "on training without --eval-interval. Add it"
    # A preset may choose it for a suite's final evaluation.
    counts = c.eval_interval or "eval_deterministic" not in NAMED.get()
    yield ["eval_deterministic"], counts, "on training without --eval-interval. Add it"
    yield ["pool_interval"], c.opponent_pool, "without --opponent-pool. Add it"
    yield ["learn_slots"], c.multi_agent, "without --env-backend magent or pettingzoo"
    played = any(not entry.endswith(("=random", "=still")) for entry in c.group_policy)
    yield ["group_epsilon"], played, "without --group-policy GROUP=RUN"
    yield ["log_info"], c.env_backend != "magent", "on MAgent2's games, which have no infos"
    has_spread = c.distribution != "beta" or c.network
    yield ["log_std_init", "reset_log_std"], has_spread, "with --distribution beta"
    yield ["cnn_features"], c.cnn != "none", "with --cnn none"
    yield ["cnn", "cnn_features"], not c.encoder or c.gail or c.critic_keys, "beside --encoder"
    on_gpu = c.device.startswith("cuda")
    yield ["cuda_deterministic", "cuda_graphs"], on_gpu, "on the CPU"
    yield ["precision"], on_gpu or c.precision != "tf32", "on the CPU, which has no tf32"


def _by_spaces(c: Config, specs: Collection[GroupSpec]) -> Iterator[_Rule]:
    parts = [part for spec in specs for part in spec.parts]
    continuous = ["log_std_init", "distribution", "sde_sample_freq", "reset_log_std"]
    yield continuous, any(spec.actions.continuous for spec in specs), "on discrete actions"
    has_sequences = any(leaf.path[-1:] == ("mask",) for part in parts for leaf in part.leaves)
    yield ["max_items"], has_sequences, "without a Sequence in the observation"
    has_images = any(part.is_image for part in parts)
    yield ["cnn", "cnn_features"], has_images or c.cnn == "none", "without images"
    has_layers = c.hidden_sizes or c.critic_hidden_sizes or c.network
    has_cnn = has_images and c.cnn != "none" and not c.encoder
    for name, counts in (("activation", has_layers), ("layer_norm", has_layers or has_cnn)):
        yield [name], counts, "without hidden layers. Add --hidden-sizes"
    has_screens = any(part.is_screen for part in parts)
    yield ["cnn"], has_screens or c.cnn in ("none", "impala"), "on images this small"
    has_statistics = c.normalize_obs and any(part.scale is None for part in parts)
    statistics = ["warmup_steps", "freeze_obs_stats"]
    yield statistics, has_statistics, "where no observation is standardised"
    yield (
        ["normalize_obs"],
        has_statistics or not c.normalize_obs,
        "on pixels, which are only scaled",
    )
    yield ["warmup_steps"], not c.init_from, "on the statistics of --init-from"


def _names_in_own_code(kind: type) -> set[str]:
    """Return the names that a user's algorithm reads, since its base may leave them unread."""
    own = [each for each in kind.__mro__ if not each.__module__.startswith("a2c_ppo_acktr.")]
    members = [member for each in own for member in vars(each).values()]
    return {name for each in members if isfunction(each) for name in each.__code__.co_names}
