"""Compiles kernels with LLVM, each of them once in a process."""

import functools
import threading
from collections.abc import Iterable
from importlib import resources

import llvmlite.binding as llvm

from a2c_ppo_acktr.engines.cpu.emit import emit
from a2c_ppo_acktr.engines.cpu.statements import Kernel

RUNTIME = resources.files(__package__).joinpath("runtime.ll")


class Machine:
    """Machine code for one kind of processor. It lasts as long as this object."""

    def __init__(self, processor: str, features: str) -> None:
        # How many vectors of 16 floats its registers hold.
        self._registers = 32 if "+avx512f" in features else 8
        target = llvm.Target.from_default_triple()
        machine = target.create_target_machine(processor, features, opt=2, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(RUNTIME.read_text()), machine)
        self._engine.finalize_object()
        self._kernels: dict[Kernel, int] = {}
        self._lock = threading.Lock()

    def function(self, name: str) -> int:
        """Return the address of a function of ``runtime.ll``."""
        return int(self._engine.get_function_address(name))

    def compile(self, kernels: Iterable[Kernel]) -> dict[Kernel, int]:
        """Return a table that has the address of each of these kernels."""
        with self._lock:
            missing = (each for each in dict.fromkeys(kernels) if each not in self._kernels)
            names = {each: f"kernel{i}" for i, each in enumerate(missing, len(self._kernels))}
            if names:
                texts = (f"define i32 @{names[x]}{emit(x, self._registers)}" for x in names)
                self._engine.add_module(llvm.parse_assembly("\n".join(texts)))
                self._engine.finalize_object()
                self._kernels |= {kernel: self.function(name) for kernel, name in names.items()}
        return self._kernels


@functools.cache
def this_machine() -> Machine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Machine(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
