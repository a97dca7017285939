"""Errors whose message alone tells a user what is wrong."""


class OnwardError(Exception):
    """Shown as one line, without a traceback."""


class ProtocolError(OnwardError):
    """A message is malformed or inconsistent."""


class WorkerError(OnwardError):
    """A worker refused a batch, or failed on it."""
