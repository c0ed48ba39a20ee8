"""Functions that run under a claim that is made of their arguments."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from ._claim import Claim
from ._errors import Invalid
from ._keys import KEY_FORMATTER

F = TypeVar("F", bound=Callable[..., Any])

Keys = str | Iterable[str] | Callable[..., str | Iterable[str]]


class Arguments:
    """The arguments of one call of a decorated function."""

    def __init__(self, bound: inspect.BoundArguments) -> None:
        bound.apply_defaults()
        self._bound = bound

    def text(self, template: str) -> str:
        return KEY_FORMATTER.vformat(template, (), self._bound.arguments)

    def label(self, template: str | None) -> str | None:
        """Only people read it, so it may show any value."""
        return template and template.format_map(self._bound.arguments)

    def value(self, option: object) -> Any:
        """What a function of the arguments gives, or a template with them put in, or a constant."""
        if callable(option):
            return option(*self._bound.args, **self._bound.kwargs)
        return self.text(option) if isinstance(option, str) else option

    def keys(self, keys: Keys) -> list[str]:
        if not callable(keys) and not isinstance(keys, str):
            return [self.text(key) for key in keys]
        made = self.value(keys)
        return [made] if isinstance(made, str) else list(made)


def _check_template(template: str, function: Callable[..., Any]) -> None:
    parameters = inspect.signature(function).parameters
    for _, field, _, _ in KEY_FORMATTER.parse(template):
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
            with claim_for(Arguments(signature.bind(*args, **kwargs))):
                result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError(
                    f"{function!r} returns a coroutine, which would run after the release; "
                    "put the lock's decorator directly on the `async def`"
                )
            return result

        async def asynchronous(*args: Any, **kwargs: Any) -> Any:
            async with claim_for(Arguments(signature.bind(*args, **kwargs))):
                return await function(*args, **kwargs)

        wrapper = asynchronous if inspect.iscoroutinefunction(function) else plain
        return cast("F", functools.wraps(function)(wrapper))

    return decorate
