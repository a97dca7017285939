"""The exchanges of data ranks in shared memory, with rows so wide that each takes many rounds."""

import mmap

import torch

from onward_worker.distributed.cpu_groups import MailboxGroup
from onward_worker.distributed.groups import DPMetadata
from onward_worker.kernels.cpu.collectives import MAILBOX_BYTES
from tests.worker.team import FORKS

RANKS, WIDTH = 3, 150_001


def exchange(rank, path):
    with path.open("r+b") as file:
        group = MailboxGroup(rank, RANKS, mmap.mmap(file.fileno(), 0))
    torch.manual_seed(0)
    for counts in torch.randint(9, (12, RANKS)) * (torch.rand(12, RANKS) < 0.7):
        rows, *parts = torch.randn(1 + RANKS, int(counts.sum()), 1).expand(-1, -1, WIDTH).clone()
        x, *own = (tensor.split(counts.tolist())[rank] for tensor in (rows, *parts))
        dp_metadata = DPMetadata(counts.int(), rows)
        assert torch.equal(group.gather_rows(x, dp_metadata), rows)
        assert torch.equal(group.return_rows(parts[rank], dp_metadata, x, x), sum(own) + x)


def test_rows_go_to_every_rank_and_come_back_added_in_order(tmp_path):
    (path := tmp_path / "mailboxes").write_bytes(bytes(RANKS * MAILBOX_BYTES))
    with FORKS.Pool(RANKS) as pool:
        for result in [pool.apply_async(exchange, (rank, path)) for rank in range(RANKS)]:
            result.get(120)
