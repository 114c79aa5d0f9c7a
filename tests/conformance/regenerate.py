"""Rewrites the vector files beside this script with what PyTorch does on real ranks. Needs torch and numpy.

The cases are drawn from a fixed seed, among those that PyTorch supports. docs/conformance.md gives the format.
"""

import itertools
import json
import logging
import math
import random
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

# For each size of world: the meshes' sizes, and the ranks that they leave out.
MESHES = {
    1: [([1], [])],
    2: [([2], []), ([2, 1], [])],
    3: [([3], []), ([2], [0])],
    4: [([4], []), ([2, 2], []), ([1, 3], [1])],
    6: [([2, 3], []), ([3, 2], []), ([2, 2], [0, 3])],
    8: [([2, 4], []), ([4, 2], []), ([2, 2, 2], [])],
}
NAMES = ["pp", "dp", "tp"]


def from_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def local_of(tensor):
    return {"shape": list(tensor.shape), "values": [int(value) for value in tensor.flatten().tolist()]}


def counting(shape):
    return torch.arange(math.prod(shape)).reshape(shape)


def spell(placements):
    def one(placement):
        if isinstance(placement, _StridedShard):
            return f"S({placement.dim},order=1)"
        if isinstance(placement, Shard):
            return f"S({placement.dim})"
        return f"P({placement.reduce_op})" if isinstance(placement, Partial) else "R"

    return ",".join(map(one, placements))


def draw_shape(draw):
    rank = draw.choice([0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3])
    longest = [0, 19, 8, 4][rank]
    return [0 if draw.random() < 0.03 else draw.randint(1, longest) for _ in range(rank)]


def draw_placements(draw, mesh, shape):
    dims = range(-len(shape), len(shape))
    return [Shard(draw.choice(dims)) if dims and draw.random() < 0.7 else Replicate() for _ in range(mesh.ndim)]


def draw_source(draw, mesh):
    """A shape and placements. Now and then they are FSDP2's over tensor parallelism, which must divide evenly."""
    if mesh.ndim == 2 and draw.random() < 0.15:
        return [mesh.size() * draw.randint(1, 2), 2], [_StridedShard(0, split_factor=mesh.size(1)), Shard(0)]
    shape = draw_shape(draw)
    return shape, draw_placements(draw, mesh, shape)


def mesh_case(_, mesh, member):
    names = mesh.mesh_dim_names
    subsets = [dims for count in range(1, mesh.ndim + 1) for dims in itertools.combinations(names, count)]

    def each(answer):
        return from_every_rank(answer() if member else None)

    case = {"coordinates": each(lambda: list(mesh.get_coordinate())), "groups": {}, "slices": [], "flatten": []}
    for name in names:
        case["groups"][name] = each(lambda name=name: dist.get_process_group_ranks(mesh.get_group(name)))
    for dims in subsets:
        case["slices"].append({"dims": dims, "ranks": each(lambda dims=dims: mesh[dims].mesh.flatten().tolist())})
        if len(dims) > 1 and mesh.size() == dist.get_world_size():  # All ranks must take part in _flatten.
            groups = each(lambda dims=dims: dist.get_process_group_ranks(mesh[dims]._flatten().get_group()))
            case["flatten"].append({"dims": dims, "groups": groups})
    return case


def distribute_case(draw, mesh, member):
    shape, placements = draw_source(draw, mesh)
    is_source = member and not any(mesh.get_coordinate())
    result = distribute_tensor(counting(shape) if is_source else torch.full(shape, -1), mesh, placements)
    locals_ = from_every_rank(local_of(result.to_local()) if member else None)
    return {"shape": shape, "placements": spell(placements), "locals": locals_}


def reshard_case(draw, mesh, member):
    shape, before = draw_source(draw, mesh)
    after = draw_placements(draw, mesh, shape)
    source = distribute_tensor(counting(shape), mesh, before)
    held = local_of(source.to_local())
    result = local_of(source.redistribute(mesh, after).to_local())
    lacking = set(result["values"]) - set(held["values"])
    return {
        "shape": shape,
        "from": spell(before),
        "to": spell(after),
        "locals": from_every_rank(result if member else None),
        "minimal_bytes": 8 * sum(from_every_rank(len(lacking) if member else 0)),
    }


def reduce_case(draw, mesh, member):
    shape = draw_shape(draw)
    before, after = draw_placements(draw, mesh, shape), draw_placements(draw, mesh, shape)
    op = draw.choice(["sum", "sum", "avg", "min", "max"])
    reduced = draw.sample(range(mesh.ndim), draw.randint(1, min(2, mesh.ndim)))
    for dim in reduced:
        before[dim] = Partial(op)
    template = distribute_tensor(counting(shape), mesh, [Replicate() if isinstance(p, Partial) else p for p in before])

    # Terms differ along the Partial dims only, and are multiples of the mesh's size so that averages stay whole.
    term = sum(mesh.get_coordinate()[dim] * 5**place for place, dim in enumerate(reduced)) if member else 0
    local = ((template.to_local() + 3) * (term + 2) % 11 - 5) * mesh.size()
    dtype = "float64" if op == "avg" else "int64"
    before = [Shard(p.dim % len(shape)) if isinstance(p, Shard) else p for p in before]  # As from_local needs.
    source = DTensor.from_local(
        local.to(getattr(torch, dtype)), mesh, before, shape=template.shape, stride=template.stride()
    )
    inputs = from_every_rank(local_of(local) if member else None)
    result = source.redistribute(mesh, after).to_local()
    fulls = from_every_rank(local_of(source.full_tensor())["values"] if member else None)
    return {
        "shape": shape,
        "from": spell(before),
        "to": spell(after),
        "dtype": dtype,
        "inputs": inputs,
        "locals": from_every_rank(local_of(result) if member else None),
        "full": next(full for full in fulls if full is not None),
    }


# The file, what makes a case, and how many on each mesh. Flattening changes what PyTorch does next, so it comes last.
KINDS = [
    ("distribute", distribute_case, 6),
    ("redistribute", reshard_case, 10),
    ("redistribute", reduce_case, 5),
    ("mesh", mesh_case, 1),
]


def run_rank(rank, world, scratch):
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store{world}", rank=rank, world_size=world)
    draw = random.Random(world)
    numbers = itertools.count()
    for sizes, left_out in MESHES[world]:
        ranks = [other for other in range(world) if other not in left_out]
        names = NAMES[-len(sizes) :]
        mesh = DeviceMesh("cpu", torch.tensor(ranks).reshape(sizes), mesh_dim_names=tuple(names))
        for kind, make_case, count in KINDS:
            for _ in range(count):
                case = {"id": f"{kind}-{world}.{next(numbers)}", "world": world}
                case["mesh"] = {"names": names, "sizes": sizes, "ranks": ranks}
                case |= make_case(draw, mesh, rank in ranks)
                if rank == 0:
                    with open(f"{scratch}/{kind}.jsonl", "a") as file:
                        print(json.dumps(case, separators=(",", ":")), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # PyTorch warns of each redistribution that takes it several steps.
    with tempfile.TemporaryDirectory() as directory:
        for size in MESHES:
            torch.multiprocessing.start_processes(run_rank, (size, directory), nprocs=size, start_method="fork")
        for path in Path(directory).glob("*.jsonl"):
            (Path(__file__).parent / path.name).write_text(path.read_text())
