"""What `torch.cuda` is to a GPU. Graphs keep a real one's rules, and memory is make-believe."""

import contextlib
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TOTAL_BYTES = 100_000_000
GRAPH_BYTES = 2_000_000
STEP_BYTES = 10_000_000
used_by_others = 0
log = []
"""Captures, replays and waits, in order."""

_graphs = weakref.WeakSet()
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}


class ToyGraph(TorchDispatchMode):
    """Replays torch's operations on the very tensors and numbers that they were recorded with.

    No Python runs again, so an input outside the fixed buffers stays stale.
    """

    def __init__(self):
        super().__init__()
        self._calls = []
        _graphs.add(self)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in _READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*args, **(kwargs or {}))
        self._calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        log.append(("replay", self.size))
        for function, args, kwargs, result in self._calls:
            fresh = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    @property
    def size(self):
        """The first operation of a step is on its token ids."""
        return len(self._calls[0][1][0])


@contextlib.contextmanager
def graph(toy_graph, pool):
    with toy_graph:
        yield
    log.append(("capture", toy_graph.size, pool))


def graph_pool_handle():
    return object()


class Event:
    """Never passes until it is waited for, or has been asked a few times."""

    def __init__(self):
        self._queries_left = 0

    def record(self):
        self._queries_left = 1000

    def query(self):
        self._queries_left -= 1
        return self._queries_left < 0

    def synchronize(self):
        log.append(("wait", self))
        self._queries_left = 0


def synchronize():
    log.append(("wait", None))


def mem_get_info():
    return TOTAL_BYTES - used_by_others - memory_allocated(), TOTAL_BYTES


def memory_allocated():
    return len(_graphs) * GRAPH_BYTES


def max_memory_allocated():
    return memory_allocated() + STEP_BYTES


def reset_peak_memory_stats():
    pass
