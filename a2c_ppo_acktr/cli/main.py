"""Picks the verb, and turns what goes wrong into a message and an exit status."""

import faulthandler
import logging
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from a2c_ppo_acktr import __version__
from a2c_ppo_acktr.cli.flags import Parser
from a2c_ppo_acktr.core.errors import RunError, UsageError, did_you_mean, eprint, silence

_STDERR = 2
# Each verb's module has ``add_arguments(parser)`` and ``run(arguments) -> int``. It imports
# torch only inside ``run``, so that help and mistakes are answered at once.
_VERBS = {
    "train": ("train", "train a policy"),
    "resume": ("resume", "go on with a run from its last checkpoint"),
    "eval": ("evaluate", "score a run's policy"),
    "enjoy": ("enjoy", "watch a run's policy, in a window or as a video"),
    "export": ("export", "write a run's policy as one ONNX or torch.export file"),
    "import": (
        "import_upstream",
        "make a run folder of a Stable-Baselines3 model or an upstream checkpoint",
    ),
    "record": ("record", "save a run's episodes as demonstrations"),
    "check-env": ("check_env", "step an environment; report its faults and its speed"),
    "plot": ("plot", "draw learning curves, with seeds grouped"),
    "report": ("report", "compare groups of runs, with confidence intervals"),
    "reproduce": ("reproduce", "train a run again, and compare the weights"),
    "tune": ("tune", "search for the best settings, on several seeds and tasks"),
    "bench": ("bench", "run a suite of experiments, or measure speed and memory"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    logger, handler = logging.getLogger("a2c_ppo_acktr"), _Notices()
    logger.addHandler(handler)
    logger.propagate = False
    if not faulthandler.is_enabled():  # a simulator that crashes this process still says where
        faulthandler.enable(_STDERR, all_threads=False)
    displaced = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        try:
            return _run_verb(arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        silence(sys.stdout)
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except Exception as error:
        return _report(error, debug="--debug" in arguments)
    finally:
        signal.signal(signal.SIGTERM, displaced)
        logger.removeHandler(handler)
        logger.propagate = True


def _run_verb(arguments: list[str]) -> int:
    verb = arguments[0] if arguments else "--help"
    if verb in ("-h", "--help"):
        print("usage: a2c-ppo VERB [FLAGS]\n\nFast, reproducible PPO, A2C, ACKTR and GAIL.\n")
        print("\n".join(f"  {name:<10} {summary}" for name, (_, summary) in _VERBS.items()))
        print("\nFor a verb's flags: a2c-ppo VERB --help")
        return 0 if arguments else 2
    if verb == "--version":
        print(__version__)
        return 0
    if verb not in _VERBS:
        hint = did_you_mean(verb, _VERBS) or f" The verbs are {', '.join(_VERBS)}."
        raise UsageError(f"There is no verb {verb!r}.{hint}")
    module_name, summary = _VERBS[verb]
    module = import_module(f"{__package__}.{module_name}")
    parser = Parser(prog=f"a2c-ppo {verb}", description=summary[0].upper() + summary[1:] + ".")
    module.add_arguments(parser)
    return int(module.run(parser.parse(arguments[1:])))


def _report(error: Exception, debug: bool) -> int:
    if debug:
        eprint("".join(traceback.format_exception(error)).rstrip())
    expected = isinstance(error, UsageError | RunError)
    message = error if expected else f"{type(error).__name__}: {error}\nAdd --debug to see where."
    eprint(f"error: {message}")
    return 2 if isinstance(error, UsageError) else 1


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. It unwinds as Ctrl-C does, so that the environments are closed."""


def _exit_on_signal(*_: Any) -> None:
    raise _Terminated


class _Notices(logging.Handler):
    """Prints each notice once, to the current stderr, which a progress bar may have replaced."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._said:
            self._said.add(text)
            eprint(f"note: {text}")
