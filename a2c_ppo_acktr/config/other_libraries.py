"""What Stable-Baselines3, RL Baselines3 Zoo and CleanRL call our settings."""

# From what to write here, to their names for it.
_THEIRS = {
    "--env-name": "env env_id",
    "--env-name module:Id": "gym_packages",
    "--wrapper": "env_wrapper wrapper_class",
    "--num-processes": "n_envs",
    "--num-workers": "vec_env vec_env_cls",
    "--frame-stack": "n_stack",
    "--normalize-obs and --normalize-reward": "normalize vec_normalize",
    "--normalize-obs": "norm_obs",
    "--normalize-reward": "norm_reward",
    "--log-info": "info_keywords monitor_kwargs",
    "--num-env-steps": "total_timesteps n_timesteps",
    "--num-steps": "n_steps",
    "--lr": "learning_rate",
    "--lr-schedule linear": "anneal_lr",
    "--optimiser": "optimizer_class use_rms_prop",
    "--eps": "rms_prop_eps",
    "--entropy-coef": "ent_coef",
    "--value-loss-coef (for PPO, twice Stable-Baselines3's; the same as CleanRL's)": "vf_coef",
    "--advantage-norm minibatch": "normalize_advantage norm_adv",
    "--ppo-epoch": "n_epochs update_epochs",
    "--minibatch-size": "batch_size",
    "--num-mini-batch": "num_minibatches",
    "--clip-param": "clip_range clip_coef",
    "--clip-value-loss, whose range is --clip-param": "clip_range_vf clip_vloss",
    "--hidden-sizes and --critic-hidden-sizes": "net_arch",
    "--activation": "activation_fn",
    "--hidden-sizes, --activation, --log-std-init and --cnn": "policy_kwargs",
    "chosen from the observation; see --cnn and --network": "policy",
    "--encoder": "features_extractor_class",
    "--cnn-features": "features_dim cnn_output_dim",
    "--distribution gsde": "use_sde",
    "--distribution tanh": "squash_output",
    "--recurrent-policy --recurrent-cell lstm --recurrent-size N": "lstm_hidden_size",
    "--cuda-deterministic": "torch_deterministic",
    "--log-dir": "exp_name log_folder",
    "--tracker tensorboard": "tensorboard_log",
    "--tracker wandb": "track",
    "--tracker wandb, with WANDB_PROJECT in the environment": "wandb_project_name",
    "--tracker wandb, with WANDB_ENTITY in the environment": "wandb_entity",
    "on unless you give --quiet": "verbose progress progress_bar",
    "always on; see --save-interval": "save_model",
    "--save-interval, which counts updates": "save_freq",
    "--eval-interval, which counts updates": "eval_freq",
    "--eval-episodes, or eval's --episodes": "n_eval_episodes",
    "--stop-at 'eval_return>=X'": "reward_threshold",
    "--init-from": "trained_agent",
    "--from-zoo": "conf_file",
    "a flag for each setting, or --config": "hyperparams",
    "a2c-ppo enjoy RUN --video FILE": "capture_video",
    "a2c-ppo tune --trials N": "optimize_hyperparameters n_trials",
}
OURS = {name: ours for ours, names in _THEIRS.items() for name in names.split()}


def hint_for(name: str) -> str:
    """Return a sentence, with a leading space, that gives our name for a flag; or nothing."""
    ours = OURS.get(name.lstrip("-").replace("-", "_").removeprefix("no_"))
    return f" Here that is {ours}." if ours else ""
