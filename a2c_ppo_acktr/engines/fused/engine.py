"""The fused acting, update and reward scaling: thin drivers of the kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.optimiser import MOMENTS
from a2c_ppo_acktr.algo.ppo import PPO
from a2c_ppo_acktr.algo.rewards import ReturnScaling
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.core.types import Metrics, PolicyInput, State
from a2c_ppo_acktr.engines.fused import acting, handover, statistics
from a2c_ppo_acktr.engines.fused.arrays import (
    ACTOR,
    APPROX_KL,
    CRITIC,
    METRICS,
    Descent,
    Epoch,
    Objective,
)
from a2c_ppo_acktr.engines.fused.binding import (
    aligned_zeros,
    bind_moments,
    bind_network,
    bind_rollout,
    named_views,
)
from a2c_ppo_acktr.engines.fused.descent import learn_epoch
from a2c_ppo_acktr.engines.fused.jit import bind_arguments, cache_folder, cache_is_writable
from a2c_ppo_acktr.maths.moments import RunningMeanStd
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.samplers import shuffled
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.transport.packet import OBSERVATION_PREFIX

_WORTH_A_THREAD = 4_000_000  # rows times parameters: a pass of about half a millisecond
_METRICS_WIDTH = 32  # keeps the two towers' rows on different cache lines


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
    """Scales each observation once, when it is acted on, and keeps the result for the update."""

    def __init__(self, policy: ActorCritic, storage: RolloutStorage) -> None:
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
        self._act = bind_arguments(
            acting.act, self.network, self.rollout, noise, self._moments, self._column
        )

    def act(self, step: int, columns: slice) -> np.ndarray:
        start = step * self.rollout.slots + columns.start
        stop = start + columns.stop - columns.start
        if self._column < 0:
            self.scale_rows(start, stop)
        self._act(start, stop)
        return self.rollout.actions[start:stop]

    def refresh_statistics(self) -> None:
        for moments, column in self._normalised:
            statistics.observe(self.rollout, moments, column)

    def scale_rows(self, start: int, stop: int) -> None:
        if self._column < 0:
            inputs = self.storage.inputs(torch.arange(start, stop))
            self.rollout.inputs[start:stop] = self.scaled(inputs)
        else:
            acting.scale_vectors(self.rollout, self._moments, self._column, start, stop)

    def scaled(self, inputs: PolicyInput) -> np.ndarray:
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
        self._helper: ThreadPoolExecutor | None = None
        is_worth_it = len(actor.rollout.advantages) * size >= _WORTH_A_THREAD
        if is_worth_it and second_thread and usable_cores() > 1:
            self._helper = ThreadPoolExecutor(1, "critic")
            self._helpers_buffers = (
                actor.network._replace(activations=aligned_zeros(*actor.network.activations.shape)),
                actor.rollout,
                self.descent._replace(deltas=aligned_zeros(*self.descent.deltas.shape)),
            )
        self._moments = {
            name: named_views(flat, actor.policy)
            for name, flat in zip(moments, self.descent.moments, strict=True)
        }
        self.objective = Objective(
            ppo=self._is_ppo,
            clip_value_loss=config.clip_value_loss,
            standardise_minibatch=config.advantage_norm == "minibatch",
            value_loss_coef=config.value_loss_coef,
            entropy_coef=config.entropy_coef,
            max_grad_norm=config.max_grad_norm,
            eps=config.eps,
            alpha=config.alpha,
        )

    def epoch(self) -> Metrics:
        algorithm, actor = self._algorithm, self._actor
        rows, count = len(actor.rollout.advantages), algorithm.minibatches(algorithm.config)
        order = shuffled(rows, algorithm.generator, actor.storage.device).numpy()
        clip = getattr(algorithm, "clip_param", 0.0)
        self._learn(Epoch(order, count, algorithm.lr, clip, self._metrics, handover.new_board()))
        names = METRICS if self._is_ppo else METRICS[:APPROX_KL]
        return dict(zip(names, self._metrics[ACTOR].tolist(), strict=False))

    def estimate_advantages(self, revalue: bool = False) -> None:
        config, actor, rollout = self._algorithm.config, self._actor, self._actor.rollout
        if not revalue:
            actor.scale_rows(len(rollout.advantages), len(rollout.values))
        acting.value(actor.network, rollout.inputs, rollout.values)
        if config.use_proper_time_limits and (finals := actor.storage.final_inputs()):
            values = np.empty(len(finals[0]), np.float32)
            acting.value(actor.network, actor.scaled(finals[1]), values)
            rollout.final_values[finals[0].numpy()] = values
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

    def _learn(self, epoch: Epoch) -> None:
        actor = self._actor
        try:
            if self._helper:
                self._helper.submit(
                    learn_epoch, *self._helpers_buffers, self.objective, epoch, True
                )
            learn_epoch(actor.network, actor.rollout, self.descent, self.objective, epoch, False)
        finally:
            handover.close(epoch.board)
