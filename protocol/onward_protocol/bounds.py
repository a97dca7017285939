"""What validation is made of. Each group of a batch, and each part of a request, checks itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from onward_protocol.errors import ProtocolError

if TYPE_CHECKING:
    from onward_protocol.control import WorkerInfo
    from onward_protocol.forward import ForwardInput
    from onward_protocol.requests import Submit


class BatchGroup:
    """An optional field of `ForwardInput`."""

    __slots__ = ()

    def check(self, batch: ForwardInput, limits: WorkerInfo) -> None:
        """Raises ProtocolError. The batch's lengths and tokens are valid by now."""
        raise NotImplementedError


class RequestPart:
    """An optional field of `Submit`."""

    __slots__ = ()

    def check(self, request: Submit, limits: WorkerInfo) -> None:
        """Raises ProtocolError if it would make the worker refuse a whole batch."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """What a batch must carry when the request is new to its slot."""
        return 0

    @property
    def row_cost(self) -> int:
        """How much of a step's budget of rows each of the request's rows takes."""
        return 1


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ProtocolError(f"the batch has {count} {what}; this worker's limit is {limit}")


def check_value(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ProtocolError(f"{name} is {value}, outside {low} to {high}")


def check_range(name: str, values: NDArray[Any], length: int, low: float, high: float) -> None:
    if len(values) != length:
        raise ProtocolError(f"{name} has {len(values)} entries instead of {length}")
    if values.size:
        # On short arrays argmin is several times faster than min. Both find a NaN.
        for value in (values.item(values.argmin()), values.item(values.argmax())):
            if not low <= value <= high:
                raise ProtocolError(f"{name} holds {value}, outside {low} to {high}")
