"""Progress on stderr: a live bar on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Iterator, Mapping
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from a2c_ppo_acktr.core.errors import eprint
from a2c_ppo_acktr.core.types import UpdateResult
from a2c_ppo_acktr.runs.history import History

_SECONDS_BETWEEN_FRAMES = 0.2
_SECONDS_BETWEEN_LINES = 5.0


def format_return(mean: float | None) -> str:
    return "none yet" if mean is None else f"{mean:.{3 if abs(mean) < 10 else 1}f}"


class Display:
    def __init__(self, title: str, total_steps: int, history: History, quiet: bool) -> None:
        self._total, self._history, self._quiet = total_steps, history, quiet
        self._next_time = 0.0
        self._evaluation: float | None = None  # the latest
        self._bar: Progress | None = None
        if quiet:
            return
        console = Console(stderr=True)
        if console.is_interactive:
            self._bar = Progress(
                BarColumn(bar_width=None),
                TaskProgressColumn(),
                TextColumn("{task.description}", markup=False),
                console=console,
                auto_refresh=False,  # a refresh thread would take the GIL from the loop
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("starting", total=total_steps)
        eprint(title)
        if self._bar:
            self._bar.start()

    def show(self, update: UpdateResult) -> None:
        now, env_steps = time.monotonic(), update.env_steps
        self._evaluation = update.metrics.get("eval_return", self._evaluation)
        if self._quiet or (now < self._next_time and env_steps < self._total):
            return
        self._next_time = now + (_SECONDS_BETWEEN_FRAMES if self._bar else _SECONDS_BETWEEN_LINES)
        mean, speed = self._history.mean_return, self._history.steps_per_second
        text = f"{env_steps:,} steps | return {format_return(mean)}"
        if speed and self._history.warmed_up:
            left = timedelta(seconds=round(max(self._total - env_steps, 0) / speed))
            text += f" | {speed:,.0f} steps/s | {left} left"
        if more := " | ".join(self._further(update.metrics)):
            text += ("\n" if self._bar else " | ") + more  # a terminal would crop one long line
        if self._bar:
            self._bar.update(self._task, completed=env_steps, description=text, refresh=True)
        else:
            eprint(f"{min(env_steps / self._total, 1):4.0%} {text}")

    def _further(self, metrics: Mapping[str, float]) -> Iterator[str]:
        if self._evaluation is not None:
            yield f"eval {format_return(self._evaluation)}"
        if "approx_kl" in metrics:
            yield f"KL {metrics['approx_kl']:.2g}"
        for name, value in metrics.items():
            if name.startswith("info/"):
                key = name.removeprefix("info/")
                yield f"{key if key.isprintable() else repr(key)} {value:.3g}"

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
