"""Stable-Baselines3's ``policy`` and ``policy_kwargs``, as our settings."""

from typing import Any

from a2c_ppo_acktr.config.zoo_entry import Keys
from a2c_ppo_acktr.core.errors import UsageError

ACTIVATIONS = {
    "Tanh": "tanh",
    "ReLU": "relu",
    "ELU": "elu",
    "SiLU": "silu",
    "GELU": "gelu",
    "LeakyReLU": "leaky-relu",
}
# The default extractor of each, its hidden layers, and the keyword and default of the CNN's width.
_POLICIES = {
    "MlpPolicy": ("FlattenExtractor", [64, 64], None),
    "CnnPolicy": ("NatureCNN", [], ("features_dim", 512)),
    "MultiInputPolicy": ("CombinedExtractor", [64, 64], ("cnn_output_dim", 256)),
}
_ACTOR_GAIN = 0.01
_OPTIMISERS = {"Adam": "adam", "RMSprop": "rmsprop", "RMSpropTFLike": "rmsprop"}
_TORCH_EPS = 1e-8
_POLICY_ADAM_EPS = 1e-5  # only where no optimizer_kwargs are given


def network_settings(entry: Keys, options: Keys) -> dict[str, Any]:
    policy = str(entry.take("policy", "MlpPolicy"))
    kind = policy.replace("Lstm", "")
    if kind not in _POLICIES:
        raise UsageError(
            f"policy must be {' or '.join(_POLICIES)}, not {policy!r}. For your own, see --network."
        )
    extractor, hidden, width = _POLICIES[kind]
    if (given := _class_name(options.take("features_extractor_class", extractor))) != extractor:
        options.refuse("features_extractor_class", given, "give yours as --encoder")
    settings: dict[str, Any] = {
        "cnn": "nature" if width else "none",
        "actor_gain": _ACTOR_GAIN,
        "log_std_init": options.setting("log_std_init", "log_std_init", 0),
        "activation": _activation(options),
        **_layers(options, hidden),
    }
    if width:
        inner = options.inner("features_extractor_kwargs")
        settings["cnn_features"] = inner.setting(width[0], "cnn_features", width[1])
        options.only("share_features_extractor", True, "actor and critic share the CNN")
    options.take("share_features_extractor")  # flattening has no weights to share
    options.only("ortho_init", True, "the weights start orthogonal")
    options.only("normalize_images", True, "screens are scaled to 0..1")
    options.only("full_std", True, "gSDE has a deviation for each feature and action")
    options.only("use_expln", False, "gSDE's deviations are exp(log_std)")
    options.only("squash_output", False, "actions are clipped to their bounds")
    steps = entry.take("sde_sample_freq", -1)
    if entry.switch("use_sde", False):
        steps = None if steps in (-1, 0) else steps
        steps = entry.checked("sde_sample_freq", "sde_sample_freq", steps)
        settings |= {"distribution": "gsde", "sde_sample_freq": steps}
    return settings | (_memory(options) if kind != policy else {})


def optimiser_settings(options: Keys, rms_prop_eps: float | None = None) -> dict[str, Any]:
    """Choose the optimiser as Stable-Baselines3 does. ``rms_prop_eps`` is A2C's, if it uses it."""
    if rms_prop_eps is not None and "optimizer_class" not in options:
        if ignored := options.take("optimizer_kwargs"):
            options.refuse("optimizer_kwargs", ignored, "A2C needs optimizer_class with them")
        return {"optimiser": "rmsprop", "eps": rms_prop_eps, "alpha": 0.99}
    name = _class_name(options.take("optimizer_class", "Adam"))
    if name == "RMSpropTFLike":
        options.refuse("optimizer_class", name, "torch's RMSprop adds eps outside the root")
    elif name not in _OPTIMISERS:
        options.refuse("optimizer_class", name, "Adam is used")
    optimiser, given = _OPTIMISERS.get(name, "adam"), options.take("optimizer_kwargs")
    eps = _POLICY_ADAM_EPS if name == "Adam" and given is None else _TORCH_EPS
    inner = options.inner("optimizer_kwargs", given)
    inner.only("weight_decay", 0, "ours is decoupled; see --weight-decay")
    settings = {"optimiser": optimiser, "eps": inner.setting("eps", "eps", eps)}
    if optimiser == "rmsprop":
        settings["alpha"] = inner.setting("alpha", "alpha", 0.99)
    return settings


def _class_name(reference: Any) -> str:
    return str(reference).rpartition(".")[2]


def _activation(options: Keys) -> str:
    name = _class_name(options.take("activation_fn", "Tanh"))
    if name not in ACTIVATIONS:
        options.refuse("activation_fn", name, f"Tanh is used; ours are {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS.get(name, "tanh")


def _layers(options: Keys, default: list[int]) -> dict[str, Any]:
    layers, shared = options.take("net_arch", default), []
    if isinstance(layers, list) and layers and isinstance(layers[-1], dict):  # before version 1.8
        *shared, layers = layers
        if shared:
            options.refuse("net_arch", shared, "actor and critic each get these shared layers")
    both = {"pi": layers, "vf": layers} if not isinstance(layers, dict) else layers
    each = options.inner("net_arch", both)
    actor, critic = (
        options.checked("net_arch", "hidden_sizes", shared)
        + options.checked("net_arch", "hidden_sizes", each.take(key, []))
        for key in ("pi", "vf")
    )
    return {"hidden_sizes": actor} | ({} if actor == critic else {"critic_hidden_sizes": critic})


def _memory(options: Keys) -> dict[str, Any]:
    """Translate RecurrentPPO's options. By default its critic has an LSTM of its own."""
    options.only("n_lstm_layers", 1, "the LSTM has one layer")
    own = options.switch("enable_critic_lstm", True)
    if not options.switch("shared_lstm", False):
        options.refuse("enable_critic_lstm", own, "actor and critic share one LSTM")
    size = options.setting("lstm_hidden_size", "recurrent_size", 256)
    return {"recurrent_policy": True, "recurrent_cell": "lstm", "recurrent_size": size}
