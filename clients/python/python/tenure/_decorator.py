"""Functions that run under a claim, and the keys that are made of their arguments."""

from __future__ import annotations

import functools
import gc
import inspect
import re
import string
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

from ._claim import Claim
from ._errors import Invalid

F = TypeVar("F", bound=Callable[..., Any])

Keys = str | Iterable[str] | Callable[..., str | Iterable[str]]


_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")


def _has_set(value: object, text: str, depth: int = 4) -> bool:
    """Whether `text` shows a set that is in `value`, or is it."""
    if isinstance(value, set | frozenset):
        return str(value) in text
    parts = gc.get_referents(value) if depth and not isinstance(value, type | ModuleType) else ()
    return any(_has_set(part, text, depth - 1) for part in parts)


def _varies(value: object, shown: object) -> bool:
    """Whether its text differs between processes, so that a key with it would exclude nobody."""
    if isinstance(value, str | int):
        return False
    text = format(shown)
    if inspect.isroutine(value) or _ADDRESS.search(text):
        return True
    return "{" in text and _has_set(value, text)


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        converted = super().convert_field(value, conversion)
        if _varies(value, converted):
            raise Invalid(
                f"a {type(value).__name__} has no text to put in a key that is the same in every "
                "process; name one of its fields, or make the key with a function"
            )
        return converted


def _default_key(function: Callable[..., Any]) -> str:
    """A script is named as it would be if it were imported from its own folder."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        # Not `sys.modules`, whose `__main__` may be a launcher such as cProfile.
        script = getattr(inspect.unwrap(function), "__globals__", {})
        if (spec := script.get("__spec__")) is not None and spec.name != module:
            module = spec.name
        elif path := script.get("__file__"):
            module = Path(path).stem
    return f"{module}.{function.__qualname__}"


_FORMATTER = _Formatter()


class Arguments:
    """The arguments of one call of a decorated function."""

    def __init__(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        bound.apply_defaults()
        self._function, self._bound = function, bound

    def text(self, template: str) -> str:
        return _FORMATTER.vformat(template, (), self._bound.arguments)

    def value(self, option: object) -> Any:
        """What a function of the arguments gives, or a template with them put in, or a constant."""
        if callable(option):
            return option(*self._bound.args, **self._bound.kwargs)
        return self.text(option) if isinstance(option, str) else option

    def keys(self, keys: Keys | None) -> list[str]:
        if keys is None:
            return [_default_key(self._function)]
        if not callable(keys) and not isinstance(keys, str):
            return [self.text(key) for key in keys]
        made = self.value(keys)
        return [made] if isinstance(made, str) else list(made)


def _check_template(template: str, function: Callable[..., Any]) -> None:
    parameters = inspect.signature(function).parameters
    for _, field, _, _ in _FORMATTER.parse(template):
        if field is not None and (name := re.split(r"[.\[]", field)[0]) not in parameters:
            raise Invalid(f"{template!r} names {name!r}, which is no parameter of {function!r}")


def decorator(
    claim_for: Callable[[Arguments], Claim[Any]], templates: Iterable[object]
) -> Callable[[F], F]:
    """Runs each call of a function under the claim that `claim_for` makes of its arguments."""
    texts = [template for template in templates if isinstance(template, str)]

    def decorate(function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            raise TypeError(f"put @{type(function).__name__} above the lock's decorator")
        if not callable(function):
            raise TypeError("the lock's decorator needs parentheses, as in @client.locked()")
        # `contextmanager` hides a generator behind a plain function.
        inner = inspect.unwrap(function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(f"{function!r} would yield after the release; use `with` inside it")
        for template in texts:
            _check_template(template, function)
        signature = inspect.signature(function)

        def plain(*args: Any, **kwargs: Any) -> Any:
            with claim_for(Arguments(function, signature.bind(*args, **kwargs))):
                result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError(
                    f"{function!r} returns a coroutine, which would run after the release; "
                    "put the lock's decorator directly on the `async def`"
                )
            return result

        async def asynchronous(*args: Any, **kwargs: Any) -> Any:
            async with claim_for(Arguments(function, signature.bind(*args, **kwargs))):
                return await function(*args, **kwargs)

        wrapper = asynchronous if inspect.iscoroutinefunction(function) else plain
        return cast("F", functools.wraps(function)(wrapper))

    return decorate
