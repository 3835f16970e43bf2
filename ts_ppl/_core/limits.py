"""Requests that are refused before any work is done."""

from numbers import Integral

import psutil


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse a job of ``size`` bytes if that is over three quarters of the machine's memory."""
    limit = 0.75 * psutil.virtual_memory().total
    if size > limit:
        raise ValueError(
            f"{what} would need about {size / 1e9:,.1f} GB, and the limit here is {limit / 1e9:,.1f} GB. "
            f"{remedy}"
        )
