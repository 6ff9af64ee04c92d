"""What a user's own file looks like: PPO with one more term in its loss."""

from typing import Any

import a2c_ppo_acktr as a2c


class Decayed(a2c.PPO):
    def loss(self, batch: Any) -> Any:
        loss, metrics = super().loss(batch)
        decay: Any = sum(p.square().sum() for p in self.policy.parameters())
        return loss + 1e-4 * decay, metrics | {"decay": decay.detach()}
