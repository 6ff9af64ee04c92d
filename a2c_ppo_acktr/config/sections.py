"""Every setting, with its default, range and help. ``None`` means automatic, or off.

``defaults.py`` replaces some of these defaults, by the algorithm and the kind of task.
"""

from dataclasses import dataclass
from typing import Any, Literal

from a2c_ppo_acktr.config.fields import setting
from a2c_ppo_acktr.core.types import Reading

_Schedule = Literal["constant", "linear", "cosine"]


RECENT_EPISODES = 100  # the window of every reported training return
GLOBAL_STATE = "global_state"  # the observation's key for --critic-state
SUCCESS = "is_success"  # the key of an info that is logged unasked

_Backend = Literal[
    "gymnasium",
    "vector",
    "ale",
    "envpool",
    "tensor",
    "mujoco-batch",
    "motrix",
    "magent",
    "pettingzoo",
]
_ON_DEVICE = ("tensor", "mujoco-batch", "motrix")
MULTI_AGENT_BACKENDS = ("magent", "pettingzoo")


def split_info_key(entry: str) -> tuple[str, str]:
    key, _, reduction = entry.rpartition(":")
    return (key, reduction) if key and reduction in ("sum", "mean", "max") else (entry, "last")


@dataclass(frozen=True, kw_only=True)
class EnvironmentSettings:
    """Environment"""

    env_name: str = setting(
        "PongNoFrameskip-v4", "a Gymnasium id, module:Id or module:factory", objects=True
    )
    env_kwargs: dict[str, Any] = setting(
        {}, "arguments for the environment, as a JSON object", objects=True
    )
    env_index_kwarg: str | None = setting(
        None, "give each copy, evaluation's too, its own number as this argument"
    )
    env_backend: _Backend = setting(
        "gymnasium", "what steps the environments; gymnasium is our worker pool"
    )
    wrapper: tuple[str, ...] = setting(
        (),
        "wrappers, innermost first, as module:Class; JSON keywords may follow each",
        objects=True,
    )
    num_processes: int = setting(
        16, "number of environments, or of worlds of agents", aliases=("num_envs",), at_least=1
    )
    frame_stack: int | None = setting(
        None, "frames per observation; automatic: 4 for single screens, else 1", at_least=1
    )
    critic_keys: tuple[str, ...] = setting(
        (), "keys of a Dict observation that only the critic sees; nested keys as outer.inner"
    )
    critic_state: bool = setting(False, "show the critic a PettingZoo game's global state (MAPPO)")
    image_keys: tuple[str, ...] = setting(
        (),
        "keys of the observation to read as images; an observation without keys is `observation`",
    )
    vector_keys: tuple[str, ...] = setting((), "keys to read as plain numbers, and not as images")
    max_items: int = setting(
        32, "the longest Sequence; a shorter one is padded", at_least=1, at_most=65_536
    )
    read_by_shape: bool = setting(
        False, "as upstream: take any three axes for an image, and obey no mask in the observation"
    )
    scale_actions: bool = setting(
        True, "stretch the policy's -1 to 1 over the action's bounds; off for robot simulators"
    )
    action_masks: bool = setting(True, "obey the environment's action mask, if it has one")
    normalize_obs: bool = setting(True, "standardise vector and small grid observations")
    robust_stats: bool = setting(
        True, "keep glitches out of the statistics; without it they are those of VecNormalize"
    )
    warmup_steps: int = setting(
        64,
        "steps per environment, rounded up to whole rollouts, that start the observation "
        "statistics; they come before --num-env-steps, and are not learned from",
        at_least=0,
    )
    normalize_reward: bool | None = setting(
        None, "scale rewards by the spread of the return; automatic: off for screens, unless --gail"
    )
    clip_rewards: bool | None = setting(
        None, "learn from the sign of the reward; automatic: on for Atari, unless --gail"
    )
    log_info: tuple[str, ...] = setting(
        (),
        "keys of the info to log: the value at an episode's end, or KEY:sum, KEY:mean or KEY:max; "
        "is_success needs no flag",
    )
    step_info: tuple[str, ...] = setting(
        (), "keys of the info to keep for every step, in storage.infos, for a method of your own"
    )

    @property
    def info_keys(self) -> dict[str, str]:
        """Each logged key, and how an episode's values become one: last, sum, mean or max."""
        return {SUCCESS: "last"} | dict(map(split_info_key, self.log_info))

    @property
    def on_device(self) -> bool:
        """Whether the environments hand over tensors that are already on the training device."""
        return self.env_backend in _ON_DEVICE

    @property
    def multi_agent(self) -> bool:
        return self.env_backend in MULTI_AGENT_BACKENDS

    @property
    def reading(self) -> Reading:
        critic_keys = self.critic_keys + (GLOBAL_STATE,) * self.critic_state
        keys = critic_keys, self.image_keys, self.vector_keys
        return Reading(*keys, self.max_items, self.read_by_shape)


@dataclass(frozen=True, kw_only=True)
class AlgorithmSettings:
    """Algorithm"""

    algo: str = setting("ppo", "ppo, a2c, acktr, reppo, or your own as module:Class", objects=True)
    algo_kwargs: dict[str, Any] = setting(
        {}, "keywords for reppo, or for your own algorithm", objects=True
    )
    seed: int = setting(1, "seed of every random choice", at_least=0)
    num_env_steps: int = setting(
        10_000_000, "steps to train for, rounded down to whole rollouts", at_least=1
    )
    num_steps: int = setting(5, "steps per environment in a rollout", at_least=1)
    lr: float = setting(7e-4, "learning rate", at_least=0)
    lr_schedule: Literal["constant", "linear", "cosine", "adaptive"] | None = setting(
        None,
        "how the learning rate falls to 0, or adapts to --desired-kl",
    )
    use_linear_lr_decay: bool = setting(False, "the same as --lr-schedule linear")
    optimiser: Literal["adam", "rmsprop", "muon"] | None = setting(
        None,
        "muon leaves all but the hidden layers' weights to Adam; automatic: the algorithm's own",
        aliases=("optimizer",),
    )
    weight_decay: float = setting(0.0, "decoupled decay of the weight matrices", at_least=0)
    eps: float = setting(1e-5, "epsilon of Adam and RMSprop", above=0)
    alpha: float = setting(0.99, "RMSprop's smoothing constant", at_least=0, below=1)
    gamma: float = setting(0.99, "discount factor", at_least=0, at_most=1)
    use_gae: bool = setting(False, "use generalised advantage estimation")
    gae_lambda: float = setting(0.95, "lambda of --use-gae", at_least=0, at_most=1)
    use_proper_time_limits: bool = setting(
        True, "at a time limit, bootstrap from the value of the final observation"
    )
    advantage_norm: Literal["rollout", "minibatch", "none"] | None = setting(
        None, "where advantages are standardised"
    )
    entropy_coef: float = setting(0.01, "weight of the entropy bonus", at_least=0)
    value_loss_coef: float = setting(0.5, "weight of the value loss", at_least=0)
    max_grad_norm: float = setting(0.5, "PPO and A2C scale gradients down to this norm", above=0)

    @property
    def effective_gae_lambda(self) -> float:
        """GAE's lambda. At 1, the recursion gives plain discounted returns."""
        return self.gae_lambda if self.use_gae else 1.0


@dataclass(frozen=True, kw_only=True)
class PPOSettings:
    """PPO"""

    ppo_epoch: int = setting(4, "passes over each rollout", at_least=1)
    num_mini_batch: int = setting(32, "minibatches in each pass", at_least=1)
    minibatch_size: int | None = setting(
        None, "the most rows in a minibatch, in place of --num-mini-batch", at_least=1
    )
    surrogate: Literal["clip", "spo"] = setting(
        "clip", "spo penalises the ratio's square where clip would cut its gradient"
    )
    clip_param: float = setting(0.2, "clipping range", above=0)
    clip_schedule: _Schedule = setting("constant", "how the clipping range falls to 0")
    clip_value_loss: bool = setting(True, "clip the value's change as well as the ratio")
    recompute_advantages: bool = setting(False, "value the rollout again before each pass")
    desired_kl: float = setting(0.01, "the KL that --lr-schedule adaptive aims at", above=0)
    target_kl: float | None = setting(
        None, "end the update after a pass whose mean KL estimate exceeds this", above=0
    )


@dataclass(frozen=True, kw_only=True)
class ACKTRSettings:
    """ACKTR"""

    kfac_kl_clip: float = setting(0.001, "size of the trust region", above=0)
    kfac_damping: float = setting(0.01, "added to the curvature's eigenvalues", above=0)
    kfac_momentum: float = setting(0.9, "momentum of the steps", at_least=0, below=1)
    kfac_decay: float = setting(
        0.99, "share of the old curvature that an update keeps", at_least=0, below=1
    )
    kfac_interval: int = setting(10, "updates between eigendecompositions", at_least=1)


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """Network"""

    hidden_sizes: tuple[int, ...] | None = setting(
        None,
        "layer widths of the actor and of the critic; automatic: 64 64, or none after images",
        at_least=1,
    )
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "layer widths of the critic; automatic: --hidden-sizes", at_least=1
    )
    activation: Literal["tanh", "relu", "elu", "silu", "gelu", "leaky-relu"] = setting(
        "tanh", "activation of those layers"
    )
    layer_norm: bool = setting(False, "normalise each of those layers before its activation")
    distribution: Literal["gaussian", "state-std", "tanh", "beta", "gsde"] = setting(
        "gaussian", "of continuous actions"
    )
    state_std_gain: float = setting(
        0.1, "scales what the actor adds to state-std's log deviation", above=0
    )
    sde_sample_freq: int | None = setting(
        None, "steps between draws of gsde's noise; automatic: once a rollout", at_least=1
    )
    log_std_init: float = setting(
        0.0, "initial log standard deviation of continuous actions", at_least=-20, at_most=20
    )
    actor_gain: float | None = setting(
        None,
        "gain of the actor's last layer; automatic: 0.01 for discrete actions, 1 for continuous",
        at_least=0,
    )
    cnn: Literal["upstream", "nature", "impala", "none"] = setting(
        "upstream", "the network for screens; none flattens every image"
    )
    cnn_features: int | None = setting(
        None, "width of the layer after the convolutions; automatic: that network's own", at_least=1
    )
    encoder: str | None = setting(None, "your own encoder, as module:Class", objects=True)
    network: str | None = setting(None, "your own ActorCritic, as module:Class", objects=True)
    network_kwargs: dict[str, Any] = setting({}, "keywords for it", objects=True)
    recurrent_policy: bool = setting(False, "give the policy a memory")
    recurrent_cell: Literal["gru", "lstm"] = setting("gru", "the kind of memory")
    recurrent_size: int | None = setting(
        None, "width of the memory; automatic: 64, or 512 after screens", at_least=1
    )
    chunk_length: int | None = setting(
        None,
        "steps in a recurrent training sequence; automatic: as many as the minibatches allow",
        at_least=1,
    )


@dataclass(frozen=True, kw_only=True)
class MachineSettings:
    """Machine"""

    device: str = setting(
        "auto",
        "cpu, cuda or cuda:N; auto takes a GPU for screens, tensor environments and large networks",
    )
    cuda: bool = setting(True, "let --device auto pick a GPU")
    cuda_deterministic: bool = setting(False, "use only deterministic CUDA kernels")
    cuda_graphs: bool = setting(True, "on a GPU, replay acting and the minibatch step as graphs")
    precision: Literal["float32", "tf32", "bf16"] = setting(
        "float32", "of the networks' matrix products and convolutions; meant for GPUs"
    )
    engine: Literal["auto", "torch", "compiled"] = setting(
        "auto", "compiled turns acting and learning into machine code; torch runs them as written"
    )
    num_workers: int | None = setting(
        None,
        "worker processes (for mujoco-batch, threads), 0 for none; "
        "automatic: from the cores and the cost of a step",
        at_least=0,
    )
    num_lanes: int | None = setting(
        None,
        "with 2, half of the environments step while the policy acts for the others; "
        "automatic: 2 on a GPU, else 1",
        at_least=1,
        at_most=2,
    )
    num_threads: int | None = setting(
        None, "torch threads; automatic: 1, or up to 8 for screens", at_least=1
    )
    env_timeout: float = setting(
        300.0, "seconds an environment may take over one step; 0 for no limit", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    """Output"""

    log_dir: str | None = setting(None, "the run folder; automatic: a new one under runs/")
    overwrite: bool = setting(False, "replace the run that --log-dir holds")
    resume: bool = setting(False, "go on with the run that --log-dir holds, if there is one")
    drop_callbacks: bool = setting(
        False, "resume without the callbacks or the loop that a script gave the run"
    )
    trust: bool = setting(
        False, "import and call the code that a stored run names, though you did not train it"
    )
    log_interval: int = setting(10, "updates between rows of progress.csv", at_least=1)
    save_interval: int = setting(100, "updates between checkpoints", at_least=1)
    keep_checkpoints: int = setting(3, "recent checkpoints to keep, beside the best", at_least=1)
    save_dir: str = setting(
        "./trained_models/",
        "the policy goes to DIR/<algo>/<env>.pt, or beside a file of that name; empty for nowhere",
    )
    eval_interval: int | None = setting(None, "updates between evaluations", at_least=1)
    eval_episodes: int = setting(10, "episodes in an evaluation", at_least=1)
    eval_deterministic: bool = setting(True, "evaluate the likeliest action, not a sampled one")
    eval_max_steps: int = setting(100_000, "an evaluation episode is cut short here", at_least=1)
    eval_env_kwargs: dict[str, Any] = setting(
        {}, "arguments that differ in evaluation's environments", objects=True
    )
    best_by: str | None = setting(
        None,
        "the metric that chooses best.pt, or METRIC:min; automatic: eval_return, else mean_return",
    )
    stop_at: str | None = setting(None, "finish early, once a condition such as 'METRIC>=X' holds")
    tracker: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = setting(
        (), "also log the settings and the metrics there"
    )
    tensorboard: bool = setting(False, "the same as --tracker tensorboard")
    quiet: bool = setting(False, "show no progress")

    @property
    def trackers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(("tensorboard",) * self.tensorboard + self.tracker))


@dataclass(frozen=True, kw_only=True)
class ExtensionSettings:
    """Your own method"""

    reward_transform: tuple[str, ...] = setting(
        (), "what changes the rewards, in order, as module:Class", objects=True
    )
    reward_transform_kwargs: dict[str, Any] = setting(
        {}, "keywords; each goes to the transforms that take it", objects=True
    )
    callback: tuple[str, ...] = setting(
        (), "what follows each update, as module:Class", objects=True
    )
    callback_kwargs: dict[str, Any] = setting(
        {}, "keywords; each goes to the callbacks that take it", objects=True
    )
    init_from: str | None = setting(
        None, "start from the weights and statistics of this run or checkpoint"
    )
    reset_log_std: bool = setting(False, "but explore anew, from --log-std-init")
    freeze_obs_stats: bool = setting(
        False, "keep the observation statistics as training finds them"
    )


@dataclass(frozen=True, kw_only=True)
class GailSettings:
    """GAIL"""

    gail: bool = setting(False, "learn from demonstrations, and not from the environment's reward")
    gail_experts: str | None = setting(
        None, "demonstrations: a file, a Minari folder, or minari:ID; automatic: see the next flag"
    )
    gail_experts_dir: str = setting("./gail_experts", "the folder of trajs_<env>.pt or .h5")
    gail_trajectories: int = setting(4, "episodes to take from the demonstrations", at_least=1)
    gail_subsample: int = setting(
        20, "the discriminator sees one in this many of their steps", at_least=1
    )
    gail_reward: Literal["balanced", "logit", "positive"] = setting(
        "balanced",
        "logit is log D - log(1-D), and positive -log(1-D); balanced shifts the logit so that "
        "episodes become as long as the expert's",
    )
    gail_input: Literal["action", "next-state"] = setting(
        "action", "what the discriminator sees beside the observation"
    )
    gail_hidden_sizes: tuple[int, ...] = setting((100, 100), "its layer widths", at_least=1)
    gail_lr: float = setting(1e-3, "its learning rate, and that of behaviour cloning", at_least=0)
    gail_gradient_penalty: float = setting(10.0, "weight of its gradient penalty", at_least=0)
    gail_batch_size: int = setting(128, "its batch size", at_least=1)
    gail_epoch: int = setting(5, "its passes per update", at_least=1)
    gail_warmup_epoch: int = setting(100, "its passes in each of the first 10 updates", at_least=1)
    gail_replay: int = setting(
        0, "recent policy steps that it learns from; never fewer than one rollout", at_least=0
    )
    gail_bc_epochs: int = setting(0, "passes of behaviour cloning before training", at_least=0)


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """Many agents"""

    train_groups: tuple[str, ...] = setting(
        (), "the groups that learn; without it, all that have no --group-policy"
    )
    share_policy: tuple[str, ...] = setting(
        (), "groups that learn one policy, such as red+blue, or all"
    )
    opponent_pool: int = setting(
        0,
        "in half the worlds, play against one of this many past policies",
        at_least=0,
        at_most=1000,
    )
    pool_interval: int = setting(10, "updates between the policies that join that pool", at_least=1)
    group_policy: tuple[str, ...] = setting(
        (), "how the other groups play: GROUP=random (the default), GROUP=still or GROUP=RUN"
    )
    group_epsilon: float | None = setting(
        None,
        "a GROUP=RUN takes a random action this often, and else its likeliest; without it, samples",
        at_least=0,
        at_most=1,
    )
    learn_slots: int = setting(
        65_536, "a policy with more agents than this learns from a random subset", at_least=1
    )


@dataclass(frozen=True, kw_only=True)
class Settings(
    AgentSettings,
    GailSettings,
    ExtensionSettings,
    OutputSettings,
    MachineSettings,
    NetworkSettings,
    ACKTRSettings,
    PPOSettings,
    AlgorithmSettings,
    EnvironmentSettings,
):
    """Every section, unchecked."""


SECTIONS = Settings.__bases__[::-1]
