"""Compares the compiled engine with the torch one."""

import torch

from a2c_ppo_acktr.engines.cpu.program import Program
from a2c_ppo_acktr.engines.recording import Recording
from tests.support.runs import tiny_trainer


def outcome(engine, updates=2, between=None, **settings):
    """All that was learned, and the metrics. ``between`` gets the algorithm after each update."""
    with tiny_trainer(engine=engine, **settings) as trainer:
        trainer.start()
        reports = []
        for _ in range(updates):
            metrics = trainer.update().metrics
            reports.append({k: x for k, x in metrics.items() if not k.endswith("_seconds")})
            for learner in trainer.learners.values() if between else ():
                between(learner.algorithm)
        learned = []
        for learner in trainer.learners.values():
            state = learner.state_dict()
            learned += [learner.policy.state_dict(), state["updater"], state["rewards"]]
        return _numbers([learned, reports])


def _numbers(nest):
    if isinstance(nest, dict):
        return {key: _numbers(each) for key, each in nest.items()}
    if isinstance(nest, list | tuple):
        return [_numbers(each) for each in nest]
    return None if isinstance(nest, str) else nest


def assert_engines_agree(**settings):
    ours, expected = outcome("compiled", **settings), outcome("torch", **settings)
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


def recorded(function):
    """Record a function of no arguments. The tensors that it uses keep their strides."""
    return Recording(function, (), (), torch.device("cpu"))


def compiled(function, threads=1, machine=None):
    """Return what runs the function as machine code, and its program."""
    recording = recorded(function)
    program = Program(recording.tape, recording.binding, threads, machine)
    return lambda: recording.result(program.run([])), program
