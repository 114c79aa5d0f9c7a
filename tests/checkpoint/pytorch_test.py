"""Checkpoints go from real PyTorch to meshcomm and back, on another number of ranks each time.

Run it with a Python that has torch and safetensors, and the folder of the built programs as its argument.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

DTYPES = "bool uint8 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64 complex64"
LAYOUTS = {"rows": "S(0)", "segments": "S(1,segments=[4,8])", "replicas": "R"}


def model():
    generator = torch.Generator().manual_seed(1)
    state = {
        name: torch.randint(0, 9, (5, 12), generator=generator).to(getattr(torch, name)) for name in DTYPES.split()
    }
    state["one row"] = torch.rand(1, 12, generator=generator)
    state["large"] = torch.rand(200_000, 12, generator=generator)
    state["scalar"] = torch.tensor(7)
    state['nested.é"'] = torch.rand(3, 2, 4, generator=generator)
    state["empty"] = torch.zeros(0, 3, 2)
    return state


def sharded(state, dim):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        name: distribute_tensor(whole, mesh, [Shard(dim)], src_data_rank=None) if whole.ndim == 2 else whole
        for name, whole in state.items()
    }


def assert_same(actual, expected):
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for name in expected:
        a, b = (x.to_local() if isinstance(x, DTensor) else x for x in (actual[name], expected[name]))
        assert (a.dtype, a.shape) == (b.dtype, b.shape), name
        assert torch.equal(a.to(torch.complex128), b.to(torch.complex128)), name


def as_rank(action, scratch):
    dist.init_process_group("gloo")
    if action == "save":
        writer = dcp.HuggingFaceStorageWriter(str(scratch / "torch"), save_distributed=True)
        dcp.save(sharded(model(), 0), storage_writer=writer)
    for layout in LAYOUTS if action == "load" else []:
        for dim in (0, 1):
            state = sharded({name: torch.zeros_like(whole) for name, whole in model().items()}, dim)
            dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(scratch / layout)))
            assert_same(state, sharded(model(), dim))
    dist.destroy_process_group()


def run(*command):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MESHCOMM_DEVICE": "cpu"}
    subprocess.run([str(word) for word in command], check=True, timeout=600, env=environment)


def main(programs, scratch):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1"]
    meshcomm = programs / "meshcomm"
    run(*torchrun, "--nproc-per-node=3", __file__, "save", scratch)
    for layout, placements in LAYOUTS.items():
        run(meshcomm, "run", "-n4", programs / "checkpoint_exchange", scratch / "torch", scratch / layout, placements)
        for file in (scratch / layout).glob("*.safetensors"):
            with safe_open(file, "pt") as opened:
                assert opened.metadata()["format"] == "pt"
            assert load_file(file)
    run(*torchrun, "--nproc-per-node=2", __file__, "load", scratch)

    for source in ("torch", "segments"):
        merged = scratch / f"merged {source}"
        run(meshcomm, "checkpoint", "merge", scratch / source, merged, "--max-shard-size=1MB")
        files = list(merged.glob("*.safetensors"))
        assert len(files) == 3
        assert_same({name: tensor for file in files for name, tensor in load_file(file).items()}, model())
    for file in (Path(__file__).parent / "version_1" / "step-7").glob("*.safetensors"):
        assert load_file(file)
    print("PyTorch and safetensors read what meshcomm writes, and meshcomm reads what PyTorch writes.")


if __name__ == "__main__":
    if "RANK" in os.environ:
        as_rank(sys.argv[1], Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as directory:
            main(Path(sys.argv[1]), Path(directory))
