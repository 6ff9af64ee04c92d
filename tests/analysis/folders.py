"""Writes run folders by hand, so that every figure is known."""

import json
from pathlib import Path

from a2c_ppo_acktr import load_config
from a2c_ppo_acktr.config.files import override
from a2c_ppo_acktr.config.schema import stored_settings

BASE = load_config(preset="upstream", env_name="Task-v0", algo="ppo")


def monitor(path, returns, env="Task-v0", length=10, start=100.0, times=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    times = times or range(1, len(returns) + 1)
    rows = "".join(f"{r},{length},{t}\n" for r, t in zip(returns, times, strict=True))
    path.write_text(f"#{json.dumps({'t_start': start, 'env_id': env})}\nr,l,t\n{rows}")
    return path


def run_folder(folder, returns, status="finished", progress=None, **settings):
    folder = Path(folder)
    config = stored_settings(override(BASE, settings))
    monitor(folder / "0.monitor.csv", returns, config["env_name"])
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "config": config}))
    if status:
        summary = {"status": status, "env_steps": 10 * len(returns), "weights_sha256": "abc"}
        summary["error"] = "the gearbox jammed" if status == "failed" else None
        (folder / "summary.json").write_text(json.dumps(summary))
    if progress:
        (folder / "progress.csv").write_text(progress)
    return folder


def seeds(folder, scores, **settings):
    for seed, score in enumerate(scores):
        run_folder(f"{folder}/{seed}", [score] * 3, seed=seed, **settings)
