"""Functions whose arguments Slurm's test library has changed. Both forms work."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


def or_newer(
    newer: Callable[..., _T], *, when: Callable[..., object]
) -> Callable[[Callable[..., _T]], Callable[..., _T]]:
    """Passes a call on to `newer` if `when` is true of its arguments."""

    def decorate(older: Callable[..., _T]) -> Callable[..., _T]:
        @functools.wraps(older)
        def either(*args: Any, **options: Any) -> _T:
            return (newer if when(*args, **options) else older)(*args, **options)

        return either

    return decorate
