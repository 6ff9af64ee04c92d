"""What the speed benchmarks count. Nothing here depends on how fast it ran."""

from a2c_ppo_acktr.bench import gpu
from a2c_ppo_acktr.bench.limit import flops_per_step
from a2c_ppo_acktr.bench.workloads import WORKLOADS, Workload
from tests.support.runs import TINY, read_json


def test_the_limit_counts_the_matrix_products_of_both_towers():
    first_layers, others = 2 * 4 * 64, 2 * 64 * 64 + 64 * 2 + 64
    forward = 2 * (first_layers + others)
    backward = 2 * (first_layers + 2 * others)  # an observation needs no gradient
    assert flops_per_step(WORKLOADS["W1"].config(1)) == forward + 4 * (forward + backward)


def test_the_gpu_benchmark_counts_transfers_and_skips_a_missing_simulator(cli, monkeypatch):
    tiny = {name: value for name, value in TINY.items() if name != "num_env_steps"}
    bridged = tiny | {"env_name": "HalfCheetah-v5", "env_backend": "mujoco-batch"}
    monkeypatch.setitem(gpu.WORKLOADS, "W3", Workload("", bridged))
    monkeypatch.setitem(gpu.WORKLOADS, "W4", Workload("", tiny | {"env_name": "no:Such"}))
    monkeypatch.setattr(gpu.time, "perf_counter", iter(range(0, 10**9, 100)).__next__)
    status, out, _ = cli("bench", "gpu", "--device", "cpu", "--workloads", "W4", "W3")
    skipped, *rows = read_json("gpu-check.json")["rows"]
    assert status == 0 and "skipped" in skipped and "| W4 | skipped" in out
    assert [(row["cuda_graphs"], row["graphed"]) for row in rows] == [(True, []), (False, [])]
    assert all(row["uploads_per_step"] == 1 <= row["downloads_per_step"] <= 2 for row in rows)
