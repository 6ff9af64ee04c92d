"""What a task asks of the simulator."""

from dataclasses import dataclass

from a2c_ppo_acktr.core.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The names are those of the MJCF file."""

    fields: tuple[str, ...] = ("qpos", "qvel")
    sensors: tuple[str, ...] = ()
    bodies: tuple[str, ...] = ()  # whose pose and velocity are read
    masses: tuple[str, ...] = ()  # bodies whose mass a reset sets
    frictions: tuple[str, ...] = ()  # geoms whose sliding friction a reset sets
    goal_size: int = 0  # numbers that a reset sets and the episode keeps

    def __post_init__(self) -> None:
        for kind in ("fields", "sensors", "bodies", "masses", "frictions"):
            names = getattr(self, kind)
            if not isinstance(names, tuple | list) or not all(isinstance(n, str) for n in names):
                raise UsageError(f"Plan: {kind} must be a tuple of names, not {names!r}.")
            if len(set(names)) < len(names):
                raise UsageError(f"Plan: {kind} has a name twice: {names!r}.")
            object.__setattr__(self, kind, tuple(names))
        if not isinstance(self.goal_size, int) or self.goal_size < 0:
            raise UsageError(f"Plan: goal_size must be 0 or more, not {self.goal_size!r}.")
