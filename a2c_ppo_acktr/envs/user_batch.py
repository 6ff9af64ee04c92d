"""What it takes to repeat and resume a batch of environments that runs the user's code."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.state.generators import GlobalGenerators
from a2c_ppo_acktr.state.nodes import encode
from a2c_ppo_acktr.state.rebuild import decode
from a2c_ppo_acktr.state.user_code import UserCode


class UserBatch(GlobalGenerators):
    """The batch's own global generators, and a watch on the globals that its code names.

    ``builders`` are its entry point, its wrappers and the classes of what they made.
    """

    def __init__(
        self,
        builders: Iterable[Any],
        kwargs: Mapping[str, Any],
        sources: Collection[str],
        device: Any = None,
    ) -> None:
        super().__init__(0, sources, device)
        self.code = UserCode(builders, kwargs)

    def state_dict(self) -> State:
        shared = next(iter(self.code.changed_data()), None)
        return {"streams": encode(self.position(whole=True)), "shared": shared}

    def load_state_dict(self, state: State) -> tuple[str, ...]:
        """Call after ``seed``. Returns why the batch may go on otherwise than an unbroken one."""
        if state["streams"]:
            self.move_to(decode(state["streams"]))
        advice = "which is in no instance and so in no checkpoint. Keep that in the instance (self)"
        return (f"changes {state['shared']}, {advice}",) if state["shared"] else ()
