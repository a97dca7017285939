"""The ways in which one request can fail."""

from onward_protocol.errors import OnwardError


class RequestError(OnwardError):
    """The request is at fault. `param` names the field, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextError(RequestError):
    def __init__(self, context: int, excess: str, param: str) -> None:
        message = f"this model's maximum context length is {context} tokens, but {excess}"
        super().__init__(message, param)


class UnknownModelError(RequestError):
    """The request names a model that is not served here."""


class UnavailableError(OnwardError):
    """The model is not being served: not yet, or no longer."""


class OverloadedError(OnwardError):
    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class DeadlineError(OnwardError):
    """The request has taken longer than it asked to."""


def printable(text: str) -> str:
    """An error's message as one line, which cannot steer a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
