"""What holds for every program: its bits, its checks, and the memory that it touches."""

import platform
import shutil
import subprocess
import sys

import llvmlite.binding as llvm
import pytest
import torch
from torch import nn

from a2c_ppo_acktr.engines.choice import make_engine
from a2c_ppo_acktr.engines.cpu import program, schedule
from a2c_ppo_acktr.engines.cpu.emit import emit
from a2c_ppo_acktr.engines.cpu.machine import RUNTIME, Machine, this_machine
from a2c_ppo_acktr.engines.tape import CheckFailed
from tests.support.engines import compiled
from tests.support.runs import ENVS, read_json, tiny_run

CPU = torch.device("cpu")
is_x86 = platform.machine() == "x86_64"


def gradients_of_a_large_network():
    """Its products, convolutions and sums are large enough to be cut into tiles."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 20, 3, 2, 1), nn.GELU(), nn.Conv2d(20, 16, 3), nn.Tanh(), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(576, 300), nn.LayerNorm(300), nn.Linear(300, 5))
    images, labels = torch.randn(333, 3, 16, 16), torch.randint(5, (333,))

    def gradients():
        loss = -network(images).log_softmax(1).gather(1, labels[:, None]).mean()
        return loss, torch.autograd.grad(loss, list(network.parameters()))

    return gradients


@pytest.fixture
def eager_to_share(monkeypatch):
    """Threads are then used however little they gain, and are waited for however long it takes."""
    monkeypatch.setattr(schedule, "_WORTHWHILE", 100)
    monkeypatch.setattr(schedule, "_PER_BYTE_MOVED", 0)
    monkeypatch.setattr("a2c_ppo_acktr.engines.cpu.link._PATIENCE", 100)
    program._plan.cache_clear()
    yield
    program._plan.cache_clear()


def test_tiles_match_torch_and_threads_change_no_bit(eager_to_share):
    function = gradients_of_a_large_network()
    alone = compiled(function)[0]()
    torch.testing.assert_close(alone, function(), rtol=1e-4, atol=1e-6)
    for threads in (2, 3):
        call, shared = compiled(function, threads)
        for _ in range(3):
            torch.testing.assert_close(call(), alone, rtol=0, atol=0)
        counters = torch.empty(0, dtype=torch.int64).set_(shared._memory["counters"])
        assert counters[::16].tolist() == [2**61] * threads  # each has finished a share


@pytest.mark.skipif(not is_x86, reason="needs an x86 processor")
@pytest.mark.parametrize("processor", ["haswell", "x86-64"])
def test_code_for_older_processors_gives_the_same_bits(processor):
    this_machine()
    function = gradients_of_a_large_network()
    theirs = compiled(function, machine=Machine(processor, ""))[0]()
    torch.testing.assert_close(theirs, compiled(function)[0](), rtol=0, atol=0)


def test_the_kernels_build_for_aarch64():
    """They are only built here, and not run."""
    this_machine()
    machine = Machine(llvm.get_host_cpu_name(), "")
    compiled(gradients_of_a_large_network(), machine=machine)
    kernels = [f"define i32 @k{i}{emit(x, 8)}" for i, x in enumerate(machine.compile([]))]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    module = llvm.parse_assembly("\n".join([RUNTIME.read_text(), *kernels]))
    module.verify()
    assert "fmla" in target.emit_assembly(module)


LOOKUPS = {
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i),
    "embedding": lambda x, i: nn.functional.embedding(i, x[:, None]),
    "index_put_": lambda x, i: x.index_put_((i,), x[:1] * 0),
    "index_copy_": lambda x, i: x.index_copy_(0, i, i * 0.0),
    "index_add_": lambda x, i: x.index_add_(0, i, i * 1.0),
    "scatter_": lambda x, i: x.scatter_(0, i, 0),
    "scatter_add_": lambda x, i: x.scatter_add_(0, i, i * 1.0),
    "one_hot": lambda x, i: nn.functional.one_hot(i, len(x)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises_torchs_error_and_touches_nothing(name):
    memory, lookup = torch.ones(30), LOOKUPS[name]
    fast = make_engine("compiled", CPU).jit(lambda i: lookup(memory[10:20], i), "a lookup")
    index = torch.arange(19) % 10
    fast(index)
    before = memory.clone()
    for place, bad in [(0, 10), (17, -11), (18, 2**62), (5, -(2**63))]:
        wrong = index.index_fill(0, torch.tensor(place), bad)
        with pytest.raises((IndexError, RuntimeError)) as theirs:
            lookup(torch.ones(10), wrong)
        with pytest.raises(theirs.type) as ours:
            fast(wrong)
        assert str(ours.value) == str(theirs.value) and memory.equal(before)


def test_a_division_by_a_whole_zero_raises_and_does_not_trap():
    fast = make_engine("compiled", CPU).jit(lambda a, b: a // b, "a division")
    assert fast(torch.tensor([7, -7]), torch.tensor([2, 2])).tolist() == [3, -4]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(torch.tensor([7, -7]), torch.tensor([2, 0]))


def test_a_failed_check_stops_every_thread(eager_to_share):
    left, right, index = (
        torch.ones(300, 300),
        torch.ones(300, 300),
        torch.zeros(1, dtype=torch.long),
    )
    call, _ = compiled(lambda: (left @ left @ left)[index].sum() + (right @ right)[-index].sum(), 2)
    for bad in (300, -300):
        index.fill_(bad)
        with pytest.raises(CheckFailed):
            call()
    index.zero_()
    assert call() == 300**3 + 300**2


@pytest.mark.parametrize("has_user_code", [True, False])
def test_a_tensor_that_is_replaced_resized_or_freed_is_noticed(has_user_code):
    held, engine = {"x": torch.ones(4)}, make_engine("compiled", CPU)
    engine.user_code_runs_between = has_user_code
    fast = engine.jit(lambda: held["x"].sum(), "a sum")
    assert fast() == 4
    held["x"] = torch.full((4,), 2.0)
    assert fast() == 8
    held["x"].resize_(100_000).fill_(1)
    assert fast() == 100_000
    held["x"].set_(torch.ones(3))
    assert fast() == 3
    held["x"].untyped_storage().resize_(0)
    held["x"].set_(torch.zeros(0))
    assert fast() == 0


def test_an_operation_that_is_not_lowered_is_called_in_torch():
    x = torch.randn(5, 7)
    call, mixed = compiled(lambda: (x * 2).t().sort(0).values.exp().sum(1))
    x.normal_()
    torch.testing.assert_close(call(), (x * 2).t().sort(0).values.exp().sum(1))
    assert mixed.left_to_torch == {"sort"} and not mixed.is_portable


def test_many_runs_in_one_call_draw_what_torch_draws():
    def draws(engine):
        generator = torch.Generator().manual_seed(0)
        functions = [
            lambda x: x + torch.empty(3).uniform_(-1, 1, generator=generator),
            lambda x: torch.rand(3, generator=generator) + torch.randn(20, generator=generator)[:3],
        ]
        engine = make_engine(engine, CPU)
        return [engine.jit(each, "a draw").each(torch.ones(9, 3)) for each in functions]

    torch.testing.assert_close(draws("compiled"), draws("torch"), rtol=0, atol=0)


def test_a_run_on_pictures_has_one_hash_on_any_number_of_threads():
    settings = {"engine": "compiled", "env_name": f"{ENVS}:pixels", "num_env_steps": 128}
    runs = [tiny_run(f"run{count}", num_threads=count, **settings) for count in (1, 3)]
    assert runs[0].weights_sha256 == runs[1].weights_sha256 and runs[0].is_portable


TRAIN = """
import sys
from tests.support.runs import tiny_run
for name in ("CartPole-v1", "Hopper-v5"):
    tiny_run(f"{sys.argv[1]}-{name}", env_name=name, engine="compiled", num_env_steps=512)
"""


@pytest.mark.skipif(not (is_x86 and shutil.which("qemu-x86_64")), reason="needs qemu-user")
def test_runs_have_one_hash_on_this_processor_and_on_an_emulated_haswell():
    emulator = ["qemu-x86_64", "-cpu", "Haswell"]
    for place, prefix in {"here": [], "there": emulator}.items():
        command = [*prefix, sys.executable, "-c", TRAIN, place]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stderr
    for name in ("CartPole-v1", "Hopper-v5"):
        here, there = (read_json(f"{place}-{name}/summary.json") for place in ("here", "there"))
        assert here["weights_sha256"] == there["weights_sha256"] and there["is_portable"]
        assert read_json(f"there-{name}/run.json")["hardware"]["cpu_instructions"] == "AVX2"


def test_subnormal_numbers_are_zero_in_machine_code_alone():
    tiny = torch.full((3,), 1e-30)
    assert compiled(lambda: tiny * 1e-10)[0]().tolist() == [0, 0, 0]
    assert (tiny * 1e-10 > 0).all()


def test_bytes_are_interpolated_as_torch_does_it():
    images = torch.randint(256, (2, 3, 9, 7), dtype=torch.uint8)

    def enlarged():
        return nn.functional.interpolate(images, (20, 17), mode="bilinear")

    assert compiled(enlarged)[0]().equal(enlarged())


def test_a_fault_of_the_compiler_leaves_the_function_on_torch(monkeypatch, caplog):
    monkeypatch.setattr(program, "schedule", lambda *_: 1 / 0)
    fast = make_engine("compiled", CPU).jit(lambda x: x.cos() * 12.5, "a cosine")
    assert [fast(torch.zeros(())).item() for _ in range(3)] == [12.5] * 3
    assert "a cosine on torch, which is slower: compiling it raised Zero" in caplog.text
