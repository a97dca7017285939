"""`onward cache`."""

import time
from enum import StrEnum
from typing import Annotated

from typer import Argument

from onward_protocol.errors import OnwardError
from onward_protocol.hub import disk_cache


class CacheAction(StrEnum):
    LIST = "list"
    CLEAR = "clear"


def cache(action: Annotated[CacheAction, Argument()] = CacheAction.LIST) -> None:
    """List or clear the packed weights that make a second start quick."""
    entries, folder = disk_cache.entries(), disk_cache.folder("weights")
    total = _megabytes(sum(entry.size for entry in entries))
    if action == CacheAction.CLEAR:
        try:
            disk_cache.clear()
        except OSError as error:
            raise OnwardError(f"cannot remove {error.filename}: {error.strerror}") from error
        print(f"Removed {total} from {folder}")
        return
    for entry in reversed(entries):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        state = " (unfinished)" if entry.path.suffix == disk_cache.PARTIAL else ""
        print(f"{_megabytes(entry.size):>10}  {used}  {entry.label}{state}")
    print(f"{total:>10}  in {folder}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
