"""Functions that run under a claim, and the keys that are made of their arguments."""

from __future__ import annotations

import functools
import inspect
import re
import string
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from ._claim import Claim
from ._errors import Invalid

F = TypeVar("F", bound=Callable[..., Any])

Keys = str | Iterable[str] | Callable[..., str | Iterable[str]]


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        # Such text holds an address, which differs between processes: the key would exclude nobody.
        kind = type(value)
        methods = ("__format__", "__str__", "__repr__")
        if inspect.isroutine(value) or all(getattr(kind, m) is getattr(object, m) for m in methods):
            raise Invalid(f"a {kind.__name__} has no text to put in a key; name one of its fields")
        return format(value, format_spec)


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
            return [f"{self._function.__module__}.{self._function.__qualname__}"]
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
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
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
