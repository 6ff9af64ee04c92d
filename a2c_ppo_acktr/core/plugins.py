"""Finds the user's own code from a ``module:name`` reference, and builds it."""

import importlib
import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar

from a2c_ppo_acktr.core.errors import RunError, UsageError, did_you_mean

_T = TypeVar("_T")


class Reference(str):
    """``module:Name``, with the class or callable itself. Only the name is ever stored."""

    target: Any

    @classmethod
    def to(cls, target: Any, name: str | None = None) -> Self:
        reference = cls(name or name_of(target))
        reference.target = target
        return reference

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Untrusted(Reference):
    """A name that a stranger's file holds. Looking it up raises ``refusal``."""

    refusal: UsageError

    @classmethod
    def of(cls, name: object, refusal: UsageError) -> Self:
        untrusted = cls(name)
        untrusted.target, untrusted.refusal = None, refusal
        return untrusted


def require_trusted(name: str) -> None:
    if isinstance(name, Untrusted):
        raise name.refusal


def trusted(value: Any) -> Any:
    """Return a setting's value with its untrusted names as plain ones."""
    if isinstance(value, tuple) and any(isinstance(each, Untrusted) for each in value):
        return tuple(map(trusted, value))
    return str(value) if isinstance(value, Untrusted) else value


def name_of(target: Any) -> str:
    """Return ``module:Name`` for a callable. A name with ``<`` in it cannot be imported."""
    if isinstance(target, partial):
        module, _, name = name_of(target.func).partition(":")
        return f"{module}:<partial {name}>"
    if inspect.ismethod(target) or not hasattr(target, "__qualname__"):
        kind = type(getattr(target, "__self__", target))
        return f"{kind.__module__}:<{kind.__qualname__} object>"
    return f"{target.__module__}:{target.__qualname__}"


def given_object(reference: str) -> Any:
    """Return what the caller gave in place of a name, or None."""
    return reference.target if isinstance(reference, Reference) else None


def is_local(reference: str) -> bool:
    """Return whether only the program that gave this reference can find it again."""
    name = reference.partition("{")[0]
    return "<" in name or name.startswith(("__main__:", "__mp_main__:"))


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
    """Return the class or function that ``module:name`` names. JSON keywords may follow it."""
    require_trusted(reference)
    if (given := given_object(reference)) is not None:
        return given
    path, brace, keywords = reference.partition("{")
    module_name, _, name = path.strip().partition(":")
    if not name:
        raise UsageError(f"{flag} must look like module:Name, not {reference!r}.")
    found: Any = None
    if "<" not in name:
        found = module = import_user_module(module_name, flag)
        for part in name.split("."):
            found = getattr(found, part, None)
    if not callable(found) and is_local(reference):
        raise UsageError(
            f"{flag}: {reference} belongs to the script or notebook that started this run. Call "
            "a2c_ppo_acktr from there, and give it again."
        )
    if not callable(found):
        hint = did_you_mean(name, vars(module))
        raise UsageError(f"{flag}: {module_name} has no class or function {name!r}.{hint}")
    try:
        return partial(found, **json.loads(brace + keywords)) if brace else found
    except ValueError as error:
        raise UsageError(f"{flag}: what follows {name} is not a JSON object: {error}.") from None


def load_class(reference: str, flag: str, base: type[_T]) -> type[_T]:
    kind = load_reference(reference, flag)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UsageError(
            f"{flag}: {reference} must be a subclass of a2c_ppo_acktr.{base.__name__}."
        )
    if inspect.isabstract(kind):
        lacking = ", ".join(sorted(kind.__abstractmethods__))  # type: ignore[attr-defined]
        raise UsageError(f"{flag}: {reference} must define {lacking}.")
    return kind


def keywords_of(kind: type, base: type = object) -> set[str]:
    """Return the keywords that a class and its parents add to those of ``base``."""
    names: set[str] = set()
    for each in kind.__mro__:
        if each not in base.__mro__ and "__init__" in vars(each):
            parameters = inspect.signature(vars(each)["__init__"]).parameters.values()
            names |= {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
            if not _takes_any(each):
                break
    return names - inspect.signature(base.__init__).parameters.keys()  # type: ignore[misc]


def check_keywords(kind: type, keywords: Mapping[str, Any], flag: str, base: type = object) -> None:
    """Refuse a keyword that the class does not take. One with ``**kwargs`` takes any."""
    known = keywords_of(kind, base)
    for name in () if _takes_any(kind) else keywords.keys() - known:
        takes = f"It takes {', '.join(sorted(known))}." if known else "It takes none."
        raise UsageError(f"{flag}: {kind.__name__} has no keyword {name!r}. {takes}")


def _takes_any(kind: type) -> bool:
    code = getattr(inspect.unwrap(kind.__init__), "__code__", None)  # type: ignore[misc]
    return bool(code and code.co_flags & inspect.CO_VARKEYWORDS)


def construct(kind: Callable[..., _T], flag: str, /, *arguments: Any, **keywords: Any) -> _T:
    try:
        return kind(*arguments, **keywords)
    except (UsageError, RunError):
        raise
    except Exception as error:
        raise UsageError(
            f"{flag}: {name_of(kind)} cannot be built.\n{user_traceback(error)}"
        ) from None


def user_traceback(error: BaseException) -> str:
    """Format an exception without this package's frames or the import machinery's."""
    report = traceback.TracebackException.from_exception(error)
    folders = (Path(__file__).parents[1], Path(importlib.__file__).parent)
    hidden = (*(f"{folder}{os.sep}" for folder in folders), "<frozen")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    return "".join(report.format()).rstrip()
