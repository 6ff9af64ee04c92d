"""Finds the user's own code from a ``module:name`` reference."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from a2c_ppo_acktr.core.errors import UsageError, did_you_mean


def import_user_module(name: str, flag: str) -> ModuleType:
    """Import a module that is installed or lies in the working folder."""
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise UsageError(
            f"{flag}: {name!r} is not a module name. For folder/file.py, write folder.file."
        )
    if str(Path.cwd()) not in sys.path:  # a console script does not have it there
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"{flag}: there is no module {name!r}. Install it, or run from its folder."
            ) from None
        raise UsageError(f"{flag}: importing {name!r} failed.\n{user_traceback(error)}") from None


def load_reference(reference: str, flag: str) -> Any:
    """Return the class or function that ``module:name`` names."""
    module_name, _, name = reference.partition(":")
    if not name:
        raise UsageError(f"{flag} must look like module:Name, not {reference!r}.")
    module = import_user_module(module_name, flag)
    if not callable(getattr(module, name, None)):
        hint = did_you_mean(name, vars(module))
        raise UsageError(f"{flag}: {module_name} has no class or function {name!r}.{hint}")
    return getattr(module, name)


def user_traceback(error: BaseException) -> str:
    """Format an exception without this package's frames or the import machinery's."""
    report = traceback.TracebackException.from_exception(error)
    folders = (Path(__file__).parents[1], Path(importlib.__file__).parent)
    hidden = (*(f"{folder}{os.sep}" for folder in folders), "<frozen")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    return "".join(report.format()).rstrip()
