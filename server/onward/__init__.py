"""The command line, the Python API, the HTTP server and the load generator."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "LLM",
    "CompletionOutput",
    "ContextError",
    "LogitsOutput",
    "OnwardError",
    "RecommendedItem",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
]

if TYPE_CHECKING:
    from onward.endpoints.recommendations import RecommendedItem
    from onward.errors import ContextError, RequestError
    from onward.offline.llm import LLM
    from onward.offline.outputs import CompletionOutput, LogitsOutput, RequestOutput
    from onward.offline.requests import SamplingParams
    from onward_protocol.errors import OnwardError
else:
    _HOMES = ("errors", "offline.outputs", "offline.requests", "offline.llm")

    def __getattr__(name):
        """Importing the API takes time that `onward --help` cannot spare."""
        if name not in __all__:
            raise AttributeError(f"module 'onward' has no attribute {name!r}")
        homes = (import_module(f"onward.{home}") for home in _HOMES)
        return next(getattr(home, name) for home in homes if hasattr(home, name))
