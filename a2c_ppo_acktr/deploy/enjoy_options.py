"""The choices of ``enjoy``, apart from it so that they are checked before torch is imported."""

from dataclasses import dataclass

from a2c_ppo_acktr.config.fields import check_fields, setting


@dataclass(frozen=True, kw_only=True)
class EnjoyOptions:
    video: str | None = setting(None, "write this file, and open no window")
    episodes: int | None = setting(
        None, "games to play; automatic: 1 for a video, else until the window closes", at_least=1
    )
    max_steps: int = setting(30_000, "a game is cut short here", at_least=1)
    fps: float | None = setting(
        None, "steps shown per second; automatic: real time", at_least=0.1, at_most=10_000
    )
    sample: bool | None = setting(None, "sample actions; automatic: as in the run's evaluations")
    best: bool = setting(False, "the best checkpoint, not the latest")

    def __post_init__(self) -> None:
        check_fields(self)
