"""``evaluate``: what ``a2c-ppo eval --json`` gives, from Python."""

import os
from typing import Any

from a2c_ppo_acktr.config.files import env_setting
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.deploy.policy import Policy
from a2c_ppo_acktr.training.evaluation import evaluating, saved_evaluator
from a2c_ppo_acktr.training.run import EnvMaker, Run


def evaluate(
    run_or_policy: str | os.PathLike[str] | Run | Policy,
    episodes: int | None = None,
    env: EnvMaker | None = None,
    *,
    best: bool = False,
    deterministic: bool | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a run folder or checkpoint, a loaded ``Policy``, or a ``Run`` as it stands.

    Returns what ``a2c-ppo eval --json`` prints, such as ``mean_return`` and ``returns``.
    ``env`` builds another environment; ``settings``, such as ``env_kwargs``, replace the run's.
    Actions are chosen as the run's ``eval_deterministic`` says, or as the ``Policy`` was loaded.
    """
    if deterministic is None and isinstance(run_or_policy, Policy):
        deterministic = run_or_policy._generator is None
    settings |= env_setting(env)
    if deterministic is not None:
        settings.setdefault("eval_deterministic", deterministic)
    settings |= {} if episodes is None else {"eval_episodes": episodes}
    if isinstance(run_or_policy, Run) and run_or_policy._summary and not run_or_policy._loop:
        config = run_or_policy.config  # it had finished before it was opened
        if "env_name" not in settings:  # the folder holds no objects
            arguments = config.env_kwargs | config.eval_env_kwargs | settings.get("env_kwargs", {})
            settings |= {"env_name": config.env_name, "env_kwargs": arguments}
        run_or_policy = run_or_policy.run_dir
    if not isinstance(run_or_policy, Run | Policy):
        opened = saved_evaluator(run_or_policy, best, settings)
    elif best:
        raise UsageError("Only a run folder has a best checkpoint. Give the folder.")
    elif isinstance(run_or_policy, Run):
        config, policies = run_or_policy.config, run_or_policy._require_open().trainer.policies
        opened = evaluating(config, policies, {"device": config.device} | settings)
    elif (config := run_or_policy._saved.config).multi_agent:
        raise UsageError("This policy plays among many agents. Give its run folder.")
    else:
        opened = evaluating(
            config, {MAIN_GROUP: run_or_policy._network.module}, settings, is_chosen=True
        )
    with opened as evaluator:
        return evaluator.results(evaluator.run())
