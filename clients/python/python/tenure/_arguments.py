"""The shapes that arguments come in."""

from collections.abc import Iterable, Mapping
from datetime import timedelta

Seconds = float | timedelta
Counts = Mapping[str, int] | Iterable[tuple[str, int]]


def names(many: Iterable[str]) -> list[str]:
    """Lists keys or ids. A lone string would otherwise pass for a list of its letters."""
    if isinstance(many, str | bytes):
        raise TypeError(f"expected several names, as in [{many!r}], and not one")
    return list(many)


def counts(many: Counts) -> list[tuple[str, int]]:
    """Lists the pairs of a mapping, or of an iterable of them."""
    if isinstance(many, str | bytes):
        raise TypeError(f"expected names with their counts, as in {{{many!r}: 1}}")
    return [(name, count) for name, count in (many.items() if isinstance(many, Mapping) else many)]
