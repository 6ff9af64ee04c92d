"""Run under torchrun by test_ranks.py: a loop and plug-ins, unbroken and then left half-way."""

import json
from pathlib import Path

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.core import distributed
from tests.support.methods import Bonus, Heavier, Restless
from tests.support.runs import tiny_config


class Shared(Restless):
    def update(self, progress):
        metrics = super().update(progress)
        own = [each.tolist() for each in (*self.other.parameters(), *self.head.parameters())]
        first, second = distributed.gather(own)
        return {**metrics, "same_on_ranks": first == second}


def loop(folder, leave=None, **settings):
    config = tiny_config(log_dir=folder, algo=Shared, reward_transform=[Bonus], **settings)
    seen = []
    with a2c.Run(config, callbacks=[Heavier()]) as run:
        for update in run:
            seen = [update.metrics["same_on_ranks"], run.envs.get_attr("gravity")]
            if update.update == leave:
                break
    return run.summary.weights_sha256, seen


if __name__ == "__main__":
    results = [loop("whole"), loop("run", leave=2), loop("run", resume=True)]
    Path(f"rank{distributed.launched()[0]}.json").write_text(json.dumps(results))
