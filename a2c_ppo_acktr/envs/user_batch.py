"""What it takes to repeat and resume a batch that runs the user's code."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.instance.streams import NUMPY, RANDOM, Streams
from a2c_ppo_acktr.envs.instance.user_code import UserCode
from a2c_ppo_acktr.envs.plain_data import decode, encode


class UserBatch:
    """Gives it global generators of its own, and notices what no checkpoint of it can hold.

    ``builders`` are its entry point, its wrappers and the classes of what they made.
    ``sources`` are the global generators that it needs.
    """

    def __init__(
        self, builders: Iterable[Any], kwargs: Mapping[str, Any], sources: Collection[str]
    ) -> None:
        self._builders, self._kwargs = list(builders), kwargs
        self._uses_globals = NUMPY in sources or RANDOM in sources
        self._streams = Streams(0, frozenset(sources))
        self._shared: dict[str, str] | None = None
        self._fingerprints: dict[str, str] = {}
        self.call: Callable[..., Any] = self._streams.call
        self.doubt: str | None = None  # why the latest restore may not have been exact

    def code(self) -> UserCode:
        return UserCode(self._builders, self._kwargs)

    def seed(self, seed: int) -> None:
        self._streams.seed(seed)
        if self._shared is None:
            code = self.code()
            self._shared = code.table.digests()
            self._fingerprints = code.fingerprints()

    def state_dict(self) -> State:
        now = self.code().table.digests()
        changed = (name for name, digest in now.items() if (self._shared or {}).get(name) != digest)
        return {
            "streams": json.dumps(encode(self._streams.position(whole=True))),
            "fingerprints": self._fingerprints,
            "shared": next(changed, None),
        }

    def load_state_dict(self, state: State | None) -> None:
        """Call after ``seed``. None is for a checkpoint that holds nothing of this."""
        self.doubt = None
        if state is None:
            if self._uses_globals:
                self.doubt = "draws from a global generator, which the checkpoint does not hold"
            return
        self._streams.move_to(decode(json.loads(state["streams"])))
        then = state["fingerprints"]
        edited = [name for name, now in self._fingerprints.items() if then.get(name, now) != now]
        if state["shared"]:
            self.doubt = (
                f"changes {state['shared']}, which is in no instance and so in no checkpoint. "
                "Keep that in the instance (self)"
            )
        elif edited:
            self.doubt = f"has been edited: {edited[0]} is not what it was"
