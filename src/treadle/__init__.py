"""Post-train open language models. The names in `__all__` are the whole public API."""

from treadle.errors import InputError, Stopped, TreadleError

__all__ = ["InputError", "Stopped", "TreadleError"]
