"""The GPU kernels. Products are left to torch, and none of these reads from the device.

A function in this folder that has an operation's name is its kernel.
"""

from onward_protocol.discovery import exports_of

__getattr__ = exports_of(__name__, but="deterministic")
