"""Run under torchrun by test_ranks.py: each rank learns from its half of a saved rollout."""

from contextlib import ExitStack

import pytest
import torch

from a2c_ppo_acktr import UsageError, train
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.training import data_parallel
from a2c_ppo_acktr.training.build import assemble
from a2c_ppo_acktr.training.plan import plan
from tests.support.runs import tiny_config, updates_of

ONE_BATCH = {"engine": "torch", "env_name": "Pendulum-v1", "num_mini_batch": 1, "lr": 3e-3}
CASES = {
    "ppo": ONE_BATCH | {"ppo_epoch": 3},
    "minibatch": ONE_BATCH | {"advantage_norm": "minibatch", "recompute_advantages": True},
    "a2c": ONE_BATCH | {"algo": "a2c"},
    "compiled": ONE_BATCH | {"engine": "compiled", "advantage_norm": "minibatch"},
}
COLUMNS = ("records", "actions", "log_probs", "values")


def learn_from(learner, rollout, slots):
    for name in COLUMNS:
        getattr(learner.player.storage, name).copy_(rollout[name][:, slots])
    return learner.update(0.0), learner.policy.state_dict()


def main():
    outcomes = {}
    with data_parallel.job(tiny_config()):
        rank = distributed.rank()
        for case, settings in CASES.items():
            with ExitStack() as stack:
                learner = assemble(plan(tiny_config(**settings)), stack).learners[MAIN_GROUP]
                half = slice(2 * rank, 2 * rank + 2)
                outcomes[case] = learn_from(learner, torch.load(f"{case}.pt"), half)
    with data_parallel.job(tiny_config()):  # a process may take part in one run after another
        for case, settings in {
            "acktr": {"algo": "acktr"},
            "gail": {"gail": True, "gail_experts": "demos.pt", "env_name": "Pendulum-v1"},
            "early": {"target_kl": 1e-7},
        }.items():
            with ExitStack() as stack:
                config = tiny_config(gail_warmup_epoch=2, **settings)
                trainer = assemble(plan(config), stack, data_parallel.RankTrainer)
                trainer.start()
                steps = [report.env_steps for report in updates_of(trainer)]
                learner = trainer.learners[MAIN_GROUP]
                seen = learner.player.storage.obs["vector"].clone()
                outcomes[case] = (steps, learner.policy.state_dict(), seen)
    with pytest.raises(UsageError, match="already holds a run"):  # only rank 0 looks there
        train(tiny_config(log_dir="taken"))
    torch.save(outcomes, f"rank{rank}.pt")


if __name__ == "__main__":
    main()
