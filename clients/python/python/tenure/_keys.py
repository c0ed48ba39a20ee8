"""Keys that come out the same in every process. One that differed would exclude nobody."""

from __future__ import annotations

import datetime
import inspect
import string
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

from ._errors import Invalid

# The text of any other type may show an address, or a set in the order of this process's hashes.
_PLAIN = (str, bytes, int, float, Decimal, UUID, datetime.date, datetime.time, PurePath, type(None))


def _is_plain(value: object) -> bool:
    if isinstance(value, Enum):
        return _is_plain(value.value)
    if type(value) is tuple or type(value) is list:
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if not _is_plain(value):
            raise Invalid(
                f"the text of this {type(value).__name__} may differ between processes, so it "
                "cannot go in a key; name one of its fields, or make the key with a function"
            )
        return super().convert_field(value, conversion)


KEY_FORMATTER = _Formatter()

# The file of the function that has each default key.
_FILES: dict[str, Path] = {}


def default_key(function: Callable[..., Any]) -> str:
    """Leaves out the package, which depends on how a process reached the file."""
    module = function.__module__.rpartition(".")[2]
    # Not `sys.modules`, whose `__main__` may be a launcher such as cProfile.
    name = getattr(inspect.unwrap(function), "__globals__", {}).get("__file__")
    file = Path(name or module).resolve()
    if module in ("__main__", "__mp_main__"):
        module = file.stem
    key = f"{module}.{function.__qualname__}"
    if (first := _FILES.setdefault(key, file)) != file:
        raise Invalid(f"{first} and {file} would share the default key {key!r}; give them keys")
    return key
