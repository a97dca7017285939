"""A pytest plug-in: without a GPU, Triton interprets its kernels.

Triton decides when it is first imported, which transformers does while tests are being collected.
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
