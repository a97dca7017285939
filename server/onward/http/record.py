"""What the layers that handle one request tell each other."""

from dataclasses import dataclass, field

from starlette.types import Send

from onward.generation.generation import Usage


@dataclass
class Record:
    """Handlers find it as `request.state.record`."""

    send_body: Send
    """The HTTP server's own. A stream uses it to skip five layers that only look at headers."""
    status: int = 500
    """That of the response, or of a failure after the response began."""
    usage: Usage = field(default_factory=Usage)
    body_bytes: int = 0
