"""The fused acting, update and reward scaling: thin drivers of the kernels."""

from functools import partial

import numpy as np
import torch

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.optimiser import MOMENTS
from a2c_ppo_acktr.algo.ppo import PPO
from a2c_ppo_acktr.algo.rewards import ReturnScaling, Transform
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.core.types import Metrics, PolicyInput, State
from a2c_ppo_acktr.engines.fused import acting, handover, statistics
from a2c_ppo_acktr.engines.fused.arrays import (
    ACTOR,
    APPROX_KL,
    BLOCK,
    CRITIC,
    METRICS,
    Descent,
    Epoch,
    Network,
    Objective,
)
from a2c_ppo_acktr.engines.fused.binding import (
    Binding,
    aligned_zeros,
    bind_moments,
    bind_network,
    bind_rollout,
    named_views,
)
from a2c_ppo_acktr.engines.fused.descent import learn_epoch
from a2c_ppo_acktr.engines.fused.helper import Helper
from a2c_ppo_acktr.engines.fused.jit import bind_arguments, cache_folder, cache_is_writable
from a2c_ppo_acktr.maths.moments import RunningMeanStd
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.player import RolloutPlayer
from a2c_ppo_acktr.rollout.samplers import shuffled
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.transport.packet import OBSERVATION_PREFIX

# Rows times parameters: an epoch, and a forward pass, of half a millisecond or more.
_WORTH_A_THREAD, _WORTH_SHARING = 4_000_000, 30_000_000
_METRICS_WIDTH = 32  # keeps the two towers' rows on different cache lines


def attach_fused(
    config: Config, player: RolloutPlayer, algorithm: Algorithm, rewards: list[Transform]
) -> None:
    """Let the kernels stand in for the acting, the update and the reward scaling."""
    announce_compilation()
    keeps_values = bool(config.reward_transform)
    player.actor = actor = FusedActor(algorithm.policy, player.storage, keeps_values)
    FusedUpdate(algorithm, actor, second_thread=config.num_workers != 0)
    rewards[:] = [
        FusedReturnScaling(actor, config.gamma) if type(each) is ReturnScaling else each
        for each in rewards
    ]


def announce_compilation() -> None:
    if learn_epoch.signatures:  # type: ignore[attr-defined]
        return
    if not cache_is_writable():
        warn(
            f"Compiling the fused engine, as at every start: {cache_folder()} cannot be written. "
            "Set NUMBA_CACHE_DIR to a folder that can."
        )
    elif not any(cache_folder().rglob("*learn_epoch*.nbc")):
        warn("Compiling the fused engine. This takes about 20 s, the first time only.")


class FusedActor:
    """Scales each observation once, when it is acted on, and keeps the result for the update.

    The update values all steps at once. ``keeps_values`` does so after the last action too.
    """

    def __init__(
        self, policy: ActorCritic, storage: RolloutStorage, keeps_values: bool = False
    ) -> None:
        self.policy, self.storage = policy, storage
        self.network = bind_network(policy)
        self.rollout = bind_rollout(storage, int(self.network.layers[CRITIC, 0, 0]))
        columns = {
            name: storage.layout.fields[OBSERVATION_PREFIX + name].offset // 4
            for name in storage.obs
        }
        self._normalised = [
            (bind_moments(moments), columns[part.name])
            for part, moments in policy.scaler.normalised_parts()
        ]
        self._moments = (
            self._normalised[0][0] if self._normalised else bind_moments(RunningMeanStd(0))
        )
        # A lone, unstacked vector is scaled in the kernel, straight from the records.
        self._column = columns["vector"] if len(columns) == storage.frame_stack == 1 else -1
        noise = storage.noise.flatten(0, 1).numpy()
        self._arguments = self.rollout, noise, self._moments, self._column
        self._act = bind_arguments(acting.act, self.network, *self._arguments)
        self._valued_at = len(self.rollout.advantages) if keeps_values else -1
        self.helper: Helper | None = None

    def add_helper(self) -> Helper:
        self.helper, slots = Helper(self.network), self.rollout.slots
        if slots > BLOCK and slots * len(self.network.parameters) >= _WORTH_SHARING:
            its = bind_arguments(acting.act, self.helper.network, *self._arguments)
            self._act = partial(self.helper.share, self._act, its)
        return self.helper

    def act(self, step: int, columns: slice) -> np.ndarray:
        start = step * self.rollout.slots + columns.start
        stop = start + columns.stop - columns.start
        if self._column < 0:
            self.scale_rows(start, stop)
        self._act(start, stop)
        if stop == self._valued_at:
            self.value_rows(stop)
        return self.rollout.actions[start:stop]

    def refresh_statistics(self) -> None:
        if self._normalised and self._moments.total[0] < 1:  # the first batch
            frames = {name: part[1:] for name, part in self.storage.obs.items()}
            self.policy.scaler.centre(frames, self.storage.live[1:])
        for moments, column in self._normalised:
            statistics.observe(self.rollout, moments, column)

    def scale_rows(self, start: int, stop: int) -> None:
        if self._column < 0:
            inputs = self.storage.inputs(torch.arange(start, stop))
            self.rollout.inputs[start:stop] = self._scaled(inputs)
        else:
            floats, scaled = self.rollout.floats, self.rollout.inputs
            acting.scale_vectors(floats, scaled, self._moments, self._column, start, stop)

    def value_rows(self, count: int) -> None:
        if self.helper and count * len(self.network.parameters) >= _WORTH_SHARING:
            ours, its = (partial(self._value, each.network) for each in (self, self.helper))
            self.helper.share(ours, its, 0, count)
        else:
            self._value(self.network, 0, count)

    def value_finals(self) -> None:
        if self._column < 0:
            if not (finals := self.storage.final_inputs()):
                return
            rows, scaled = finals[0].numpy(), self._scaled(finals[1])
        else:
            if not (kept := self.storage.final_records()):
                return
            rows, floats = kept[0], kept[1].view(np.float32)
            scaled = np.empty((len(rows), self.rollout.inputs.shape[1]), np.float32)
            acting.scale_vectors(floats, scaled, self._moments, self._column, 0, len(rows))
        values = np.empty(len(rows), np.float32)
        acting.value(self.network, scaled, values)
        self.rollout.final_values[rows] = values

    def _value(self, network: Network, start: int, stop: int) -> None:
        acting.value(network, self.rollout.inputs[start:stop], self.rollout.values[start:stop])

    def _scaled(self, inputs: PolicyInput) -> np.ndarray:
        return torch.cat(list(self.policy.scaler(inputs.obs).values()), 1).numpy()


class FusedReturnScaling(ReturnScaling):
    def __init__(self, actor: FusedActor, gamma: float) -> None:
        super().__init__(actor.storage, gamma)
        self._arguments = actor.rollout, bind_moments(self.moments), self.sums.numpy(), gamma

    def apply(self) -> Metrics:
        statistics.scale_rewards(*self._arguments)
        return {}


class FusedUpdate:
    """Stands in for the epochs, the advantages and the optimiser of PPO or A2C."""

    def __init__(self, algorithm: Algorithm, actor: FusedActor, second_thread: bool) -> None:
        self._algorithm, self._actor = algorithm, actor
        vars(algorithm).update(
            epoch=self.epoch, estimate_advantages=self.estimate_advantages, optimiser=self
        )
        config, moments = algorithm.config, MOMENTS[algorithm.optimiser_kind]
        self._is_ppo = isinstance(algorithm, PPO)
        size = len(actor.network.parameters)
        self.descent = Descent(
            gradients=aligned_zeros(2, size),
            deltas=aligned_zeros(2, actor.network.activations.shape[1]),
            moments=aligned_zeros(len(moments), size),
            steps=np.zeros(1, np.int64),
            shrink=aligned_zeros(1),
        )
        self._metrics = np.zeros((2, _METRICS_WIDTH))
        is_worth_it = len(actor.rollout.advantages) * size >= _WORTH_A_THREAD
        if is_worth_it and second_thread and usable_cores() > 1:
            descent = self.descent._replace(deltas=aligned_zeros(*self.descent.deltas.shape))
            self._helpers_buffers = actor.add_helper().network, actor.rollout, descent
        self._moments = {
            name: named_views(flat, actor.policy)
            for name, flat in zip(moments, self.descent.moments, strict=True)
        }
        self.max_norm = config.max_grad_norm
        self._binding = Binding(actor.policy)

    def epoch(self) -> Metrics:
        algorithm, actor = self._algorithm, self._actor
        rows, count = len(actor.rollout.advantages), algorithm.minibatches(algorithm.config)
        order = shuffled(rows, algorithm.generator, actor.storage.device).numpy()
        lr, clip = float(algorithm.lr), float(algorithm.clip_param)
        self._learn(Epoch(order, count, lr, clip, self._metrics, handover.new_board()))
        names = METRICS if self._is_ppo else METRICS[:APPROX_KL]
        return dict(zip(names, self._metrics[ACTOR].tolist(), strict=False))

    def estimate_advantages(self, revalue: bool = False) -> None:
        config, actor, rollout = self._algorithm.config, self._actor, self._actor.rollout
        if not revalue:
            self._binding.check()
            actor.scale_rows(len(rollout.advantages), len(rollout.values))
        actor.value_rows(len(rollout.values))
        if config.use_proper_time_limits:
            actor.value_finals()
        statistics.compute_returns(
            rollout, config.gamma, config.effective_gae_lambda, config.advantage_norm == "rollout"
        )

    def state_dict(self) -> State:
        return {"steps": int(self.descent.steps[0]), "moments": self._moments}

    def load_state_dict(self, state: State) -> None:
        self.descent.steps[0] = state["steps"]
        for moment, views in self._moments.items():
            for name, view in views.items():
                view.copy_(state["moments"][moment][name])

    def _objective(self) -> Objective:
        """Read anew for each epoch, since the user's loop may change the coefficients."""
        algorithm, config = self._algorithm, self._algorithm.config
        return Objective(
            self._is_ppo,
            config.clip_value_loss,
            config.advantage_norm == "minibatch",
            float(algorithm.value_loss_coef),
            float(algorithm.entropy_coef),
            float(self.max_norm),
            config.eps,
            config.alpha,
        )

    def _learn(self, epoch: Epoch) -> None:
        actor, objective = self._actor, self._objective()
        try:
            if actor.helper:
                actor.helper.submit(learn_epoch, *self._helpers_buffers, objective, epoch, True)
            learn_epoch(actor.network, actor.rollout, self.descent, objective, epoch, False)
        finally:
            handover.close(epoch.board)
