"""The tuned CPU kernels. Each row's result is the same whatever shares its batch.

A function in this folder that has an operation's name is its kernel.
"""

from onward_protocol.discovery import exports_of

__getattr__ = exports_of(__name__, but="__main__")
