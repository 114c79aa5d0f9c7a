"""Copies what gpu-check runs into one folder, with the libraries that a bare machine lacks."""

import argparse
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIMIT_MIB = 60
PROGRAMS = ["meshcomm", "gpu_perf", "all_gather_perf", "broadcast_perf"]
# The suites that every backend runs. Those that start other programs know them only by their paths in the build tree.
SHARED_SUITES = ["collectives", "dtensor", "checkpoint"]
# The driver and NCCL need the machine's own.
SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux")
ARCHIVE = "programs.tar.gz"

Case = tuple[str, str]  # A program, and the Catch2 filter for one of its cases.


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def cases_labelled(build: Path, label: str) -> list[Case]:
    listing = json.loads(output_of("ctest", "--test-dir", build, "--show-only=json-v1", "-L", f"^{label}$"))
    if not listing["tests"]:
        sys.exit(f"gpu-check: no test in {build} is labelled {label}. Build the target gpu_check_programs.")
    return [(Path(test["command"][0]).name, test["command"][1]) for test in listing["tests"]]


def hardware_cases(build: Path) -> list[Case]:
    """The tagged cases, then one of each shared suite in turn, so that a run cut short has seen all suites."""
    own = [
        (program, case)
        for program, case in cases_labelled(build, "nccl") + cases_labelled(build, "diagnosis")
        if "[hardware]" in output_of(build / "bin" / program, "--list-tests", case)
    ]
    shared = [cases_labelled(build, f"{suite}_on_simulator") for suite in SHARED_SUITES]
    return own + [case for turn in itertools.zip_longest(*shared) for case in turn if case]


def copy_stripped(source: Path, folder: Path) -> None:
    subprocess.run(["strip", "--strip-unneeded", "-o", folder / source.name, source], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    build, folder = arguments.build, arguments.folder
    if folder.exists() and not (folder / "cases.tsv").exists() and (not folder.is_dir() or any(folder.iterdir())):
        sys.exit(f"gpu-check: {folder} is in use. Name a new folder, an empty one, or one that was packed before.")

    cases = hardware_cases(build)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cases.tsv").write_text("".join(f"{program}\t{case}\n" for program, case in cases))
    for part in ("bin", "lib"):
        shutil.rmtree(folder / part, ignore_errors=True)
        (folder / part).mkdir()
    libraries = set()
    for program in {*PROGRAMS, *(program for program, _ in cases)}:
        copy_stripped(build / "bin" / program, folder / "bin")
        libraries |= set(re.findall(r"=> (/.*) \(0x", output_of("ldd", build / "bin" / program)))
    for library in map(Path, libraries):
        if not SYSTEM_LIBRARY.match(library.name):
            copy_stripped(library, folder / "lib")
    subprocess.run(["tar", "-czf", ARCHIVE, "--remove-files", "lib", "bin"], cwd=folder, check=True)
    shutil.copy(HERE / "run", folder / "gpu-check")
    commit = output_of("git", "-C", HERE, "describe", "--always", "--dirty") if shutil.which("git") else ""
    (folder / "version").write_text(commit or "unknown\n")

    mebibytes = (folder / ARCHIVE).stat().st_size / 2**20
    if mebibytes >= LIMIT_MIB:
        sys.exit(f"gpu-check: {folder} holds {mebibytes:.0f} MiB, and must stay under {LIMIT_MIB}.")
    print(f"Packed {len(cases)} test cases and the benchmarks into {folder} ({mebibytes:.0f} MiB).")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"gpu-check: {error}")
