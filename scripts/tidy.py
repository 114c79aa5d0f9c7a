"""Runs clang-tidy on each source that has not yet passed with its present text and project headers."""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# It takes about two thirds of the time of the default release of Debian 12.
LLVM = 22
GCC_ONLY_FLAG = "-mstringop-strategy=libcall"


def project_inputs(build: Path) -> dict[Path, list[Path]]:
    """Maps each compiled source to the project's files that went into it, as Ninja recorded them."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    inputs = {}
    for record in listing.split("\n\n"):
        paths = [
            (build / line.strip()).resolve() for line in record.splitlines()[1:] if not line.startswith("    /usr/")
        ]
        if paths:
            inputs[paths[0]] = sorted({path for path in paths if path.is_relative_to(ROOT)})
    return inputs


def stamp_name(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in [ROOT / ".clang-tidy", *files]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def write_database(commands: list[dict[str, str]], sources: list[Path], folder: Path) -> None:
    """Writes the compile commands of `sources`, with headers precompiled by clang in place of GCC's."""
    wanted = [command for command in commands if Path(command["file"]).resolve() in sources]
    for index, maker in enumerate(command for command in commands if command["file"].endswith("cmake_pch.hxx.cxx")):
        header = maker["file"].removesuffix(".cxx")
        users = [command for command in wanted if header in command["command"]]
        if not users:
            continue
        output = folder / f"{index}.pch"
        flags = shlex.split(maker["command"])[1:-4]
        make = [f"clang++-{LLVM}", *flags, "-w", "-fpch-instantiate-templates", "-o", str(output), maker["file"]]
        subprocess.run(make, cwd=maker["directory"], check=True)
        for command in users:
            words = shlex.split(command["command"])
            at = words.index(header)
            command["command"] = shlex.join([*words[: at - 1], "-include-pch", str(output), *words[at + 1 :]])
    (folder / "compile_commands.json").write_text(json.dumps(wanted))


def tidy(database: Path, source: Path, stamp: Path) -> bool:
    command = [f"clang-tidy-{LLVM}", "--quiet", "-p", str(database), str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("stamps", type=Path, help="where passes are remembered")
    parser.add_argument("under", type=Path, nargs="*", default=[ROOT])
    arguments = parser.parse_args()
    arguments.stamps.mkdir(parents=True, exist_ok=True)

    inputs = project_inputs(arguments.build)
    commands = json.loads((arguments.build / "compile_commands.json").read_text().replace(GCC_ONLY_FLAG, ""))
    sources = sorted({Path(command["file"]).resolve() for command in commands if command["file"].endswith(".cc")})
    stamps = {
        source: arguments.stamps / stamp_name(inputs.get(source, [source]))
        for source in sources
        if any(source.is_relative_to(path.resolve()) for path in arguments.under)
    }
    changed = [source for source, stamp in stamps.items() if not stamp.exists()]
    print(f"clang-tidy: {len(changed)} of {len(stamps)} sources have changed", flush=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        write_database(commands, changed, Path(folder))
        passed = list(pool.map(lambda source: tidy(Path(folder), source, stamps[source]), changed))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
