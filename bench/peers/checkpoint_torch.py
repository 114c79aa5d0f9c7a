"""What checkpoint_perf's --save-to and --load-dim do, with torch.distributed.checkpoint. Run it under torchrun.

checkpoint_torch.py save MODEL DIRECTORY   writes DIRECTORY/distcp and DIRECTORY/safetensors, sharded by rows
checkpoint_torch.py load MODEL DIRECTORY   times loading each, into tensors that exist
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

REPEATS = 3


def shards(model: Path, dim: int) -> dict[str, Any]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {}
    for file in model.glob("*.safetensors"):
        for name, whole in load_file(file).items():
            placement = Shard(dim % whole.ndim) if whole.ndim else Replicate()
            state[name] = distribute_tensor(whole, mesh, [placement], src_data_rank=None).clone()
    return state


def time_load(state: dict[str, Any], reader_type: Callable[[str], object], directory: Path, cold: bool) -> float:
    for path in directory.iterdir() if cold else []:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dist.barrier()
    began = time.perf_counter()
    dcp.load(state, storage_reader=reader_type(str(directory)))
    elapsed = torch.tensor(1000 * (time.perf_counter() - began))
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed)


def main(action: str, model: Path, directory: Path) -> None:
    if action == "save":
        state = shards(model, 0)
        dcp.save(state, storage_writer=dcp.FileSystemWriter(directory / "distcp"))
        writer = dcp.HuggingFaceStorageWriter(str(directory / "safetensors"), save_distributed=True)
        dcp.save(state, storage_writer=writer)
        return
    for dim in (0, -1):
        state = shards(model, dim)
        for name, reader_type in (("distcp", dcp.FileSystemReader), ("safetensors", dcp.HuggingFaceStorageReader)):
            time_load(state, reader_type, directory / name, cold=False)
            for cold in (False, True):
                median = statistics.median(
                    time_load(state, reader_type, directory / name, cold) for _ in range(REPEATS)
                )
                if dist.get_rank() == 0:
                    print(
                        f"PyTorch {name} load as S({dim}), {'cold' if cold else 'cached'}: {median:.1f} ms", flush=True
                    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
    dist.destroy_process_group()
