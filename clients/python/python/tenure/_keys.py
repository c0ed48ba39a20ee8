"""Keys that come out the same in every process. One that differed would exclude nobody."""

from __future__ import annotations

import inspect
import os
import re
import string
from collections.abc import Callable
from datetime import date, datetime, time, timezone
from decimal import Decimal
from enum import Enum
from numbers import Integral
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

from ._errors import Invalid

# The text of any other type may show an address, or a set in the order of this process's hashes.
_PLAIN = {bool, bytes, float, Decimal, UUID, date, time, datetime, type(None)}
_NUMERIC_DIRECTIVE = re.compile("%[YymdHMSfjGVuFT%]")


def _plain(value: object) -> object:
    """What stands for `value`. A subclass's own text, or an enum's, is not to be relied on."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if type(value) is datetime and value.utcoffset() is not None:
        return value.astimezone(timezone.utc)
    if type(value) in _PLAIN:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, PurePath):
        return os.fspath(value)
    raise Invalid(
        f"the text of this {type(value).__name__} may differ between processes, so it cannot go "
        "in a key; name one of its fields, or make the key with a function"
    )


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if conversion not in (None, "s"):
            raise Invalid(f"!{conversion} may differ between processes, so it cannot go in a key")
        return super().convert_field(_plain(value), conversion)

    def format_field(self, value: Any, format_spec: str) -> Any:
        if isinstance(value, date | time):
            is_local = "%" in _NUMERIC_DIRECTIVE.sub("", format_spec)
        else:
            is_local = format_spec.endswith("n")
        if is_local:
            raise Invalid(f"{format_spec!r} depends on the locale, so it cannot go in a key")
        return super().format_field(value, format_spec)


KEY_FORMATTER = _Formatter()


class DefaultKeys:
    """Names functions after their files. A module's name depends on how it was loaded."""

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}

    def of(self, function: Callable[..., Any]) -> str:
        inner = inspect.unwrap(function)
        if not hasattr(inner, "__globals__"):
            raise Invalid(f"{function!r} is no function, so it has no default key; give it a key")
        if not (name := inner.__globals__.get("__file__")):
            return f"{function.__module__}.{function.__qualname__}"
        file = Path(os.path.abspath(name))
        module = file.parent.name if file.stem == "__init__" else file.stem
        key, file = f"{module}.{function.__qualname__}", file.resolve()
        if (first := self._files.setdefault(key, file)) != file:
            raise Invalid(f"{first} and {file} would share the default key {key!r}; give them keys")
        return key
