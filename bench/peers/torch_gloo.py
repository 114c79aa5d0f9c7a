"""Times PyTorch on gloo, for bench/compare. Usage, under a launcher: torch_gloo.py OPERATION,... BYTES,...

For each cell rank 0 prints the operation, the bytes in the larger buffer, and the median microseconds a call.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def report(operation: str, size: int, call: Callable[[int], object]) -> None:
    calls = 2 if size > 1 << 20 else 10
    samples = []
    for _ in range(4):
        dist.barrier()
        began = time.perf_counter()
        for index in range(calls):
            call(index)
        slowest = torch.tensor((time.perf_counter() - began) / calls * 1e6)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        samples.append(slowest.item())
    if dist.get_rank() == 0:
        print(operation, size, statistics.median(samples[1:]), flush=True)


def time_collective(operation: str, size: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    piece = torch.ones(max(size // 4 // ranks, 1))
    whole, other = torch.ones(piece.numel() * ranks), torch.ones(piece.numel() * ranks)

    def pieces_at(root: int) -> list[torch.Tensor] | None:
        return list(whole.chunk(ranks)) if rank == root else None

    def send(root: int) -> None:
        if rank == root:
            dist.send(whole, (root + 1) % ranks)
        elif rank == (root + 1) % ranks:
            dist.recv(whole, root)

    def sendrecv(_: int) -> None:
        ops = [dist.P2POp(dist.isend, whole, (rank + 1) % ranks), dist.P2POp(dist.irecv, other, (rank - 1) % ranks)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    calls: dict[str, Callable[[int], object]] = {
        "broadcast": lambda index: dist.broadcast(whole, index % ranks),
        "all_gather": lambda _: dist.all_gather_single(whole, piece),
        "all_reduce": lambda _: dist.all_reduce(whole),
        "reduce_scatter": lambda _: dist.reduce_scatter_single(piece, whole),
        "all_to_all": lambda _: dist.all_to_all_single(other, whole),
        "reduce": lambda index: dist.reduce(whole, index % ranks),
        "gather": lambda index: dist.gather(piece, pieces_at(index % ranks), index % ranks),
        "scatter": lambda index: dist.scatter(piece, pieces_at(index % ranks), index % ranks),
        "send": lambda index: send(index % ranks),
        "sendrecv": sendrecv,
    }
    report(operation, whole.nbytes, calls[operation])


def full_tensor(rows: DTensor, _: int) -> object:
    return rows.full_tensor()


def rows_to_columns(rows: DTensor, _: int) -> object:
    return rows.redistribute(placements=[Shard(1)]).to_local()


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for operation in sys.argv[1].split(","):
        for size in sys.argv[2].split(","):
            time_collective(operation, int(size))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for side in (64, 2048):
        rows = distribute_tensor(torch.ones(side, side), mesh, [Shard(0)])
        for call in (full_tensor, rows_to_columns):
            report(call.__name__, side * side * 4, partial(call, rows))
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit.


if __name__ == "__main__":
    main()
