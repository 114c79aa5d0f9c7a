"""What bench/compare measured, as tables and as a plot. Times are microseconds a call."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple


class Cell(NamedTuple):
    ranks: int
    operation: str
    size: int


class Row(NamedTuple):
    mpi_name: str
    mpi: float
    plain: float
    world: float
    plain_ratio: float
    world_ratio: float


class Results:
    def __init__(self) -> None:
        self.limits: dict[str, list[float]] = defaultdict(list)
        self.torch: dict[Cell, list[float]] = defaultdict(list)
        self.dtensor: dict[Cell, list[float]] = defaultdict(list)
        self.passes: dict[Cell, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
        self.floors: dict[Cell, list[list[float]]] = defaultdict(list)

    def add(self, cell: Cell, mpi_name: str, times: list[float]) -> None:
        """`times` is a line of beside_mpi's."""
        mpi, plain, world, *floors = times
        self.passes[cell][mpi_name].append([mpi, plain, world, mpi / plain, mpi / world])
        if floors:
            self.floors[cell].append([floors[0], plain / floors[0], floors[1], world / floors[1]])

    def rows(self) -> dict[Cell, Row]:
        """The medians over the passes. Each ratio is the lowest over the MPIs, and the times go with the plain one."""
        rows = {}
        for cell, by_mpi in self.passes.items():
            each = [Row(name, *map(median, zip(*passes, strict=True))) for name, passes in by_mpi.items()]
            hardest = min(each, key=lambda row: row.plain_ratio)
            rows[cell] = hardest._replace(world_ratio=min(row.world_ratio for row in each))
        return rows


def size_text(size: int) -> str:
    for shift, unit in ((20, "MiB"), (10, "KiB")):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def print_tables(results: Results) -> None:
    rows = results.rows()
    for ranks in dict.fromkeys(cell.ranks for cell in rows):
        own = {cell: row for cell, row in rows.items() if cell.ranks == ranks}
        print(f"\n{f'{ranks} ranks':<23}{'MPI us':>10}{'plain us':>17}{'ratio':>7}{'world us':>11}{'ratio':>7}", end="")
        print(f"{'PyTorch us':>12}{'to plain':>10}" if own.keys() & results.torch.keys() else "")
        for cell, row in own.items():
            print(f"{cell.operation:<15}{size_text(cell.size):>8}{row.mpi:10.2f} {row.mpi_name:6}", end="")
            print(f"{row.plain:10.2f}{row.plain_ratio:7.2f}{row.world:11.2f}{row.world_ratio:7.2f}", end="")
            torch = results.torch.get(cell)
            print(f"{median(torch):12.0f}{median(torch) / row.plain:10.1f}" if torch else "")
        plain, world = zip(*((row.plain_ratio, row.world_ratio) for row in own.values()), strict=True)
        print(f"{'geometric mean':<50}{geometric_mean(plain):7.2f}{geometric_mean(world):18.2f}")
        print(f"{'worst':<50}{min(plain):7.2f}{min(world):18.2f}")
    if results.floors:
        print(f"\n{'Floors, over all jobs':<23}{'plain us':>10}{'times':>7}{'world us':>11}{'times':>7}")
    for cell, passes in results.floors.items():
        plain_floor, over_plain, world_floor, over_world = map(median, zip(*passes, strict=True))
        print(f"{cell.operation:<15}{size_text(cell.size):>8}", end="")
        print(f"{plain_floor:10.2f}{over_plain:7.2f}{world_floor:11.2f}{over_world:7.2f}")
    if results.dtensor:
        print(f"\n{'DTensor':<23}{'PyTorch us':>12}{'meshcomm us':>13}{'ratio':>8}")
    for cell, times in results.dtensor.items():
        theirs, ours = median(results.torch[cell]), median(times)
        print(f"{cell.operation:<15}{size_text(cell.size):>8}{theirs:12.0f}{ours:13.1f}{theirs / ours:8.1f}")


def write_plot(results: Results, path: Path) -> None:
    """A panel for each operation, with the ratios at 2 ranks over the sizes. Both axes are logarithmic."""
    rows = {cell: row for cell, row in results.rows().items() if cell.ranks == 2}
    operations = list(dict.fromkeys(cell.operation for cell in rows))
    sizes = sorted({cell.size for cell in rows})
    ratios = [ratio for row in rows.values() for ratio in (row.plain_ratio, row.world_ratio)]
    low, high = math.floor(math.log2(min(*ratios, 1))), math.ceil(math.log2(max(*ratios, 2)))
    panel, left, top, bottom = 170, 40, 60, 220
    width = left + panel * len(operations)

    def x_of(operation: str, size: int) -> float:
        share = math.log(size / sizes[0]) / max(math.log(sizes[-1] / sizes[0]), 1)
        return left + panel * operations.index(operation) + 18 + share * (panel - 50)

    def y_of(ratio: float) -> float:
        return bottom - (math.log2(ratio) - low) / (high - low) * (bottom - top)

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 250" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(left, 20, "Times faster than the fastest MPI, at 2 ranks:", "start"),
    ]
    for ratio in (2**power for power in range(low, high + 1)):
        colour = "#333" if ratio == 1 else "#ddd"
        parts.append(f'<path d="M{left} {y_of(ratio):.0f}H{width - 10}" stroke="{colour}"/>')
        parts.append(text(left - 6, y_of(ratio) + 4, f"{ratio:g}×", "end"))
    for operation in operations:
        parts.append(text(left + panel * (operations.index(operation) + 0.5), top - 10, operation))
        marked = {sizes[0], min(sizes, key=lambda size: abs(math.log(size * size / sizes[0] / sizes[-1]))), sizes[-1]}
        parts += [text(x_of(operation, size), bottom + 18, size_text(size)) for size in sorted(marked)]
    lines = (("plain_ratio", "on plain memory", "#d95f02"), ("world_ratio", "on tensors from World::empty", "#1f6fb4"))
    for index, (field, name, colour) in enumerate(lines):
        parts.append(text(left + 300 + 130 * index, 20, f"● {name}", "start", colour))
        for operation in operations:
            own = sorted((cell.size, getattr(row, field)) for cell, row in rows.items() if cell.operation == operation)
            points = [(round(x_of(operation, size)), round(y_of(ratio))) for size, ratio in own]
            route = " ".join(f"{x},{y}" for x, y in points)
            parts.append(f'<polyline points="{route}" fill="none" stroke="{colour}" stroke-width="2"/>')
            parts.append("".join(f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in points))
    path.write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")
