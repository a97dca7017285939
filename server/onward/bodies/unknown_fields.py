"""Fields that no schema declares: which of them are misspellings, and the log of the others."""

import json
import logging
import re
import threading
from collections.abc import Iterable

MAX_LOGGED = 1000
_LOGGED_CHARACTERS = 100
_SEPARATORS = re.compile(r"[\s_.-]")

_log = logging.getLogger("onward")
_logged: set[str] = set()
_lock = threading.Lock()


def letters(name: str) -> str:
    """What `max_tokens`, `maxTokens` and `Max-Tokens` have in common."""
    return _SEPARATORS.sub("", name).lower()


def is_misspelling(given: str, field: str) -> bool:
    """Both are `letters`. A longer field may have more typing errors."""
    return _is_within(given, field, 0 if len(field) < 4 else 1 if len(field) < 11 else 2)


def _is_within(first: str, second: str, edits: int) -> bool:
    """An edit adds, drops or changes a letter, or swaps two neighbours."""
    if not edits or first == second:
        return first == second
    if abs(len(first) - len(second)) > edits:
        return False
    while first[:1] == second[:1]:
        first, second = first[1:], second[1:]
    return (
        _is_within(first[1:], second[1:], edits - 1)
        or _is_within(first[1:], second, edits - 1)
        or _is_within(first, second[1:], edits - 1)
        or (first[:2] == second[1::-1] and _is_within(first[2:], second[2:], edits - 1))
    )


def log_ignored(names: Iterable[str]) -> None:
    """Each name once, and never its value."""
    for name in names:
        shown = name[:_LOGGED_CHARACTERS]
        with _lock:
            if shown in _logged or len(_logged) == MAX_LOGGED:
                continue
            _logged.add(shown)
            last = "; no more such fields will be logged" * (len(_logged) == MAX_LOGGED)
        _log.warning("ignoring the unknown field %s%s", json.dumps(shown), last)
