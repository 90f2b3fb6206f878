"""Wording that messages share."""

from collections.abc import Iterable


def listing(items: Iterable[object], most: int = 10) -> str:
    """The first few items on one line, and how many were left out."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
