"""Small tensor environments for the tests."""

import time
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

from tests.support import envs


class Unsaved:
    """``tests.support.envs.Counting`` in rows. It reuses its tensors, as simulators do."""

    single_observation_space = envs.Counting.observation_space
    single_action_space = envs.Counting.action_space

    def __init__(self, num_envs, device, identities=None, finals=True):
        self.num_envs, self.finals = num_envs, finals
        self.identities = torch.tensor(identities or range(num_envs), device=device)
        self.seen, self.final = torch.zeros(2, num_envs, 4, device=device)

    def reset(self, *, seed):
        self.seen.zero_()[:, 0] = self.identities
        return self.seen, {}

    def step(self, actions):
        identity, episode, steps, last = self.seen.T
        steps += 1
        last.copy_(actions)
        reward = steps + actions
        ended, odd = steps == envs.Counting.length(identity, episode), episode % 2 == 1
        # Only truncated rows may be read.
        self.final.copy_(self.seen).masked_fill_(~(ended & odd)[:, None], torch.nan)
        episode += ended
        self.seen[:, 2:].masked_fill_(ended[:, None], 0)
        info = {"final_obs": self.final} if self.finals else {}
        return self.seen, reward, ended & ~odd, ended & odd, info


class Counting(Unsaved):
    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen.copy_(state["seen"])


class Forgetful(Counting):
    def load_state_dict(self, state):
        pass


class Unseeded(Counting):
    def reset(self, *, seed):
        self.identities += 1
        return super().reset(seed=seed)


class WithArrays(Counting):
    def state_dict(self):
        return {"seen": self.seen.numpy()}


class Mixed:
    """Nested noise for observations, and every kind of action. Odd options are masked at random."""

    single_observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (3, 6, 8), np.uint8),
        depth=spaces.Box(0, 255, (5, 7), np.uint8),
        joints=spaces.Dict(
            angles=spaces.Box(-9, 9, (2, 3), np.float64), load=spaces.Box(-9, 9, ())
        ),
        secret=spaces.Box(-9, 9, (2,)),
    )
    single_action_space = spaces.Dict(
        dials=spaces.MultiDiscrete([2, 4], start=[0, -2]),
        force=spaces.Box(-0.1, 0.3, (2, 1), np.float64),
        gear=spaces.Discrete(2, start=5),
        notch=spaces.Box(-1, 2, (1,), np.int32),
    )

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device
        self.generator = torch.Generator("cpu" if device == "meta" else device)
        self.taken, self.shown = [], []

    def reset(self, *, seed):
        self.generator.manual_seed(seed)
        self.steps = 0
        return self.draw(self.single_observation_space), {"action_mask": self.mask()}

    def step(self, actions):
        self.steps += 1
        seen, final = (self.draw(self.single_observation_space) for _ in range(2))
        self.taken.append(actions)
        self.shown.append((seen, final))
        ended = self.random() < 0.2
        truncated = torch.full_like(ended, self.steps % 3 == 0)
        info = {"final_obs": final, "action_mask": self.mask()}
        return seen, actions["force"].sum((1, 2)), ended, truncated, info

    def mask(self):
        allowed = self.random(8) < 0.5
        allowed[:, ::2].fill_(True)
        return allowed

    def random(self, *shape):
        return torch.rand(self.num_envs, *shape, generator=self.generator, device=self.device)

    def draw(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.draw(child) for key, child in space.items()}
        return (self.random(*space.shape) * 9).to(getattr(torch, space.dtype.name))


class Faulty:
    """Commits ``fault`` at its third step, in row 2 where it matters, and leaves notes."""

    single_observation_space = spaces.Box(-np.inf, np.inf, (3,))
    single_action_space = spaces.MultiDiscrete([2, 2])

    def __init__(self, num_envs, device, fault=None):
        self.num_envs, self.fault = num_envs + (fault == "count"), fault
        if fault == "space":
            self.single_observation_space = spaces.Discrete(3)
        self.note("made")

    def note(self, event):
        with Path("notes").open("a") as file:
            print(event, file=file)

    def reset(self, *, seed):
        self.steps = 0
        seen = torch.zeros(self.num_envs, 3)
        seen[2:3, 0] = torch.nan if self.fault == "nan-start" else 0
        if self.fault == "old-reset":
            return seen
        return seen, {"action_mask": torch.ones(self.num_envs, 4, dtype=torch.int8)}

    def step(self, actions):
        self.steps += 1
        seen, final = torch.zeros(2, self.num_envs, 3)
        reward, mask = torch.ones(self.num_envs), torch.ones(self.num_envs, 4)
        terminated = torch.zeros(self.num_envs, dtype=torch.bool)
        truncated, info = ~terminated, {"final_obs": final, "action_mask": mask}
        match self.fault if self.steps == 3 else None:
            case "nan-obs":
                seen[2, 1] = torch.nan
            case "nan-final":
                final[2, 1] = torch.nan
            case "inf-reward":
                reward[2] = torch.inf
            case "huge":
                seen[:] = 3e38
            case "gradient":
                reward.requires_grad_()
            case "bfloat16":
                seen, reward = seen.bfloat16(), reward.bfloat16()
            case "empty-mask":
                mask[2, 2:] = 0
            case "lost-mask":
                del info["action_mask"]
            case "shape":
                seen = seen[:, :1]
            case "final-shape":
                info["final_obs"] = final[:1]
            case "reward-shape":
                reward = reward[:, None]
            case "dtype":
                terminated = terminated.float()
            case "device":
                seen = seen.to("meta")
            case "numpy":
                seen = seen.numpy()
            case "old-step":
                return seen, reward, truncated, info
            case "raise":
                raise KeyError("gearbox")
            case "hang":
                time.sleep(60)
        return seen, reward, terminated, truncated, info

    def counters(self):
        return {"steps_taken": self.steps}

    def close(self):
        self.note("closed")
