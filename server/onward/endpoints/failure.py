"""An error as OpenAI's API reports it."""

from typing import NamedTuple, Self

from onward.endpoints.schema import Json
from onward.errors import (
    ContextError,
    DeadlineError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from onward_protocol.errors import OnwardError

_KINDS: list[tuple[type[OnwardError], int, str | None]] = [
    (UnknownModelError, 404, "model_not_found"),
    (ContextError, 400, "context_length_exceeded"),
    (RequestError, 400, None),
    (DeadlineError, 408, "deadline_exceeded"),
    (OverloadedError, 429, "queue_full"),
    (UnavailableError, 503, None),
    (OnwardError, 500, None),
]


class Failure(NamedTuple):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        param = error.param if isinstance(error, RequestError) else None
        for kind, status, code in _KINDS:
            if isinstance(error, kind):
                return cls(status, str(error), code, param)
        return cls(500, "internal error; the server's log has the cause")

    def body(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        details = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": details}
