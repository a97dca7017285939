"""Open requests, their routing and their recovery. `stream.py` is the way in."""
