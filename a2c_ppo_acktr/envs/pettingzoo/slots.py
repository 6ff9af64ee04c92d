"""Writes each agent's record, and holds the outcome of its step until that is complete."""

from collections.abc import Hashable, Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

from a2c_ppo_acktr.config.sections import GLOBAL_STATE
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.observations import BadValue, ObservationCodec
from a2c_ppo_acktr.envs.pettingzoo.factory import MASK, OWN_VIEW, AgentGroup, GameFactory
from a2c_ppo_acktr.transport.packet import HEADER, Packet


@dataclass
class Outcome:
    """What has followed an agent's last action so far."""

    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    step_info: list[float] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return self.terminated or self.truncated


_NOTHING = Outcome()


class GroupWriter:
    """What the slots of one group share: their rows of its packet, and the codecs."""

    def __init__(self, factory: GameFactory, group: AgentGroup, packet: Packet) -> None:
        self.factory, self.group, self.packet = factory, group, packet
        observations = ObservationCodec(group.spec.observation_space, group.spec.reading)
        self.write = observations.writer(packet.obs)
        self.write_final = observations.writer(packet.final_obs)
        self.actions = ActionCodec(group.spec.action_space, group.spec.actions.masked)
        self.bytes = packet.records.reshape(-1).data


class AgentSlot:
    """One agent's row of a packet.

    A step lasts from an action until the agent acts again, or until the round ends. Only then does
    the record show its outcome, so a reward that comes late still reaches the last action.
    """

    def __init__(self, agent: Hashable, writer: GroupWriter, row: int) -> None:
        self.agent, self._writer, self._row = agent, writer, row
        self.record, self.action = writer.packet.records[row], writer.packet.actions[row]
        self.final_record = writer.packet.final_records[row]
        self.live = False  # whether it acts next
        self.score, self.steps = 0.0, 0
        self.outcome: Outcome | None = None  # of the step under way

    def decode_action(self) -> Any:
        return self._writer.actions.decode(self.action[None])[0]

    def may_act(self) -> bool:
        codec, mask = self._writer.actions, self._writer.packet.action_mask[self._row]
        return not codec.layout.masked or codec.allows(mask, self.action)

    def earn(self, reward: float) -> None:
        """Add a reward to the round's score, and to the last action if there has been one."""
        self.score += reward
        if self.outcome:
            self.outcome.reward += reward

    def save_outcome(self) -> list[Any] | None:
        if not self.outcome:
            return None
        final = self.final_record.tobytes() if self.outcome.truncated else None
        return [*astuple(self.outcome), final]

    def load_outcome(self, saved: list[Any] | None) -> None:
        self.outcome = Outcome(*saved[:-1]) if saved else None
        if saved and saved[-1]:
            self.final_record.data[:] = saved[-1]

    def show(self, observation: Any, info: Any, state: Any) -> None:
        """Write the record of an agent that acts next."""
        self._writer.write(self._row, self._joined(observation, state))
        self._write_mask(observation, info)
        self.live = True
        self._finish_step(first=self.outcome is None or self.outcome.has_ended)

    def show_final(self, observation: Any, state: Any) -> None:
        """Write the observation at a time limit. If there is none, the previous one stands in."""
        if observation is None:
            self.final_record[:] = self.record
        else:
            self._writer.write_final(self._row, self._joined(observation, state))

    def wait(self, round_is_new: bool) -> None:
        """Write the record of an agent that does not act next."""
        if self.live:
            self.record[:] = 0
            self._writer.packet.action_mask[self._row] = True  # so that a softmax stays finite
            self.live = False
        if round_is_new:
            self._finish_step(first=False)
        else:
            self._write_header(_NOTHING, first=False)

    def view(self, record: bytes) -> bytes:
        """Return the part of one of its records that holds the mask and the observation."""
        return record[HEADER.size : self._writer.packet.layout.fields["step_info"].offset]

    def _joined(self, observation: Any, state: Any) -> Any:
        if not self._writer.factory.critic_state:
            return observation
        is_dict = self._writer.group.is_dict and isinstance(observation, Mapping)
        return {**(observation if is_dict else {OWN_VIEW: observation}), GLOBAL_STATE: state}

    def _write_mask(self, observation: Any, info: Any) -> None:
        writer, layout = self._writer, self._writer.actions.layout
        source = observation if writer.group.observes_mask else info
        mask = source.get(MASK) if isinstance(source, Mapping) else None
        if layout.masked:
            flat = True if mask is None else writer.actions.flat_mask(mask)
            writer.packet.action_mask[self._row] = flat
        elif mask is not None and layout.choices and writer.factory.use_masks:
            raise BadValue(
                "gave an action mask now, but none at its first reset. Give one there too"
            )

    def _finish_step(self, first: bool) -> None:
        outcome, self.outcome = self.outcome or _NOTHING, None
        self._write_header(outcome, first)
        if outcome.step_info:
            self._writer.packet.step_info[self._row] = outcome.step_info

    def _write_header(self, outcome: Outcome, first: bool) -> None:
        # Never ``game_over``: a round is reported for its world, not for each agent.
        HEADER.pack_into(
            self._writer.bytes, self._row * self._writer.packet.layout.size,
            self.score, self.steps, outcome.reward, outcome.terminated, outcome.truncated,
            False, first, self.live,
        )  # fmt: skip
