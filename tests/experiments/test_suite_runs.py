import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import tomli_w

from a2c_ppo_acktr import load_results
from tests.support.runs import ENVS, TINY, read_json, start_command, tiny_run, wait_until

SETTINGS = {name: value for name, value in TINY.items() if name != "env_name"} | {"engine": "torch"}
FAULTY = f"{ENVS}:Faulty"
# On a busy machine Ray would take its own slow processes for dead, or end them to save memory.
PATIENCE = {
    "gcs_server_port_wait_time_s": 600,
    "worker_register_timeout_seconds": 600,
    "gcs_server_request_timeout_seconds": 600,
    "py_gcs_connect_timeout_s": 600,
    "agent_register_timeout_ms": 600_000,
    "health_check_failure_threshold": 1000,
    "memory_monitor_refresh_ms": 0,
}
START_RAY = """
import ray, sys
cluster = ray.init(
    address="local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20,
    _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1],
)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


def write_suite(environments=(FAULTY,), top=None, **settings):
    suite = {"environments": environments, "seeds": [3], "settings": SETTINGS | settings}
    Path("s.toml").write_text(tomli_w.dumps(suite | (top or {})))


def results():
    rows = csv.DictReader(Path("runs/s/results.csv").read_text().splitlines())
    return {row["variant"]: row for row in rows}


@pytest.fixture
def ray_address(tmp_path, monkeypatch):
    """A cluster of our own, which talks to nothing beyond the loopback address."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    for name, value in PATIENCE.items():
        monkeypatch.setenv(f"RAY_{name}", str(value))
    monkeypatch.setenv("HOME", str(tmp_path))
    # Without this file Ray asks the clouds' metadata servers where it is, statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with tempfile.TemporaryDirectory() as short_path:  # for its sockets
        command, pipe = [sys.executable, "-c", START_RAY, short_path], subprocess.PIPE
        for _ in range(3):  # Ray gives its start 30 seconds, which no setting changes
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as cluster:
                if address := cluster.stdout.readline().strip():
                    yield address
                    return
    pytest.fail("Ray did not start")


def test_a_crash_stops_nothing_and_finished_runs_are_kept_while_they_fit(cli, own_method, request):
    variants = {"crash": {"env_kwargs": {"fault": "segfault", "after": 40}}, "good": {}}
    variants["quits"] = {"callback": ["mine:Quits"]}
    top = {"variants": variants, "final_evaluation_episodes": 3}
    write_suite(top=top)
    status, out, _ = cli("bench", "run", "s.toml", "--jobs", 1)
    assert status == 1 and "failed, and is left out: Its process was ended by signal 11" in out
    crash, good = results()["crash"], results()["good"]
    assert (crash["status"], good["status"], good["env_steps"]) == ("failed", "finished", "256")
    plain = tiny_run("plain", env_name=FAULTY, seed=3, engine="torch")
    assert good["weights_sha256"] == plain.weights_sha256
    assert float(good["training_return"]) == pytest.approx(plain.mean_return, abs=1e-4)
    evaluation = json.loads(cli("eval", "plain", "--episodes", 3, "--json")[1])
    assert float(good["evaluation_return"]) == pytest.approx(evaluation["mean_return"], abs=1e-4)
    assert "final evaluation" in Path("runs/s/report.md").read_text()
    assert Path("runs/s/curves.png").exists()
    rows = json.loads(cli("report", "runs", "--json")[1])
    counts = [(row["label"], row["runs"], row["failed"]) for row in rows]
    assert counts == [("good", 1, 0), ("crash", 0, 1), ("quits", 0, 1)]
    assert "exited with status 0 before" in out and results()["quits"]["training_return"] == ""

    request.getfixturevalue("in_process")  # nothing below crashes
    write_suite(top=top, log_interval=7)
    status, _, err = cli("bench", "run", "s.toml", "--variants", "good")
    assert status == 0 and "finished already" in err and results()["good"] == good

    write_suite(top=top, lr=0.5)
    status, _, err = cli("bench", "run", "s.toml")
    assert status == 2 and "lr=0.0007 is now lr=0.5" in err and "--overwrite" in err

    write_suite([FAULTY, "CartPol-v1"], top, lr=0.5)
    status, _, err = cli("bench", "run", "s.toml", "--overwrite")
    assert status == 2 and "Did you mean CartPole-v1" in err
    assert len(list(Path("runs").rglob("evaluation.json"))) == 1  # nothing was replaced


def test_a_stopped_suite_leaves_no_process_and_goes_on_under_ray(
    cli, ray_address, own_method, monkeypatch
):
    Path("code").mkdir()  # which the cluster, started before, knows nothing of
    Path("mine.py").rename("code/mine.py")
    monkeypatch.setenv("PYTHONPATH", "code", prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.syspath_prepend("code")
    settings = {"log_info": ["gpus"], "callback": ["mine:Holds"]}
    settings |= {"algo": "mine:Decayed", "wrapper": ["mine:Infos"]}
    write_suite(**settings)
    Path("hold").touch()
    suite = start_command("bench", "run", "s.toml")
    wait_until(lambda: not Path("hold").exists() or suite.poll() is not None)
    children = psutil.Process(suite.pid).children(recursive=True)
    suite.send_signal(signal.SIGTERM)
    assert suite.wait() == 143, suite.communicate()
    assert children and not any(child.is_running() for child in children)
    (summary,) = Path("runs").rglob("summary.json")
    stopped = read_json(summary)
    assert stopped["status"] == "interrupted"

    suite = start_command("bench", "run", "s.toml", "--ray", ray_address)
    _, err = suite.communicate()
    assert suite.returncode == 0, err
    (resume,) = read_json(summary.with_name("run.json"))["resumes"]
    assert resume["env_steps"] == stopped["env_steps"] == 128
    unbroken = tiny_run("plain", env_name=FAULTY, seed=3, engine="torch", **settings)
    assert results()["Decayed"]["weights_sha256"] == unbroken.weights_sha256
    assert load_results("runs").episodes["info/gpus"][-1] == 0  # it reserved none
