"""The public calls, one module each. They take and return Arrow data, and know nothing of the database.

A module declares its calls in a tuple named `CALLS`; see `base.Call`. No other registration is needed.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from mixclust_db.operations.base import Call


@cache
def get_calls() -> dict[str, Call]:
    """Return every declared call by name."""
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return {call.name: call for module in modules for call in getattr(module, "CALLS", ())}
