"""A vendor's plug-in for an imaginary accelerator, whose tensors are really the CPU's."""

from dataclasses import replace

from onward_worker.kernels.platforms import Platform

TOY = Platform(
    "toy",
    "cpu",
    lambda: True,
    kernels="toy_vendor.no_such_module",
    collectives="toyccl",
    graph_class="ToyGraph",
    runtime_module="toy_vendor.runtime",
)
MISWIRED = replace(TOY, name="toy-miswired", kernels=None)
