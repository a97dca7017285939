"""Replicas on a Ray cluster. Ray places and starts the processes, and carries no step."""

import os

# Ray reads this as it loads. It would otherwise print a stack trace on SIGTERM, as for a crash.
os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
