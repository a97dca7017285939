"""The two checks that all validation is made of."""

from typing import Any

from numpy.typing import NDArray

from onward_protocol.errors import ProtocolError


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ProtocolError(f"the batch has {count} {what}; this worker's limit is {limit}")


def check_range(name: str, values: NDArray[Any], length: int, low: float, high: float) -> None:
    if len(values) != length:
        raise ProtocolError(f"{name} has {len(values)} entries instead of {length}")
    if values.size:
        # On short arrays argmin is several times faster than min. Both find a NaN.
        for value in (values.item(values.argmin()), values.item(values.argmax())):
            if not low <= value <= high:
                raise ProtocolError(f"{name} holds {value}, outside {low} to {high}")
