"""The compiler can undo a tuning without changing any result, so this reads what it made of the library."""

import re
import subprocess
import sys

listing = subprocess.check_output(
    ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", sys.argv[1]], text=True
)
functions = re.findall(r"^[0-9a-f]+ <(.+)>:\n((?:.+\n)+)", listing, re.MULTILINE)

moving = [(name, code) for name, code in functions if re.search(r"::(shm|N_AVX2)::", name)]
assert len(moving) > 100, len(moving)
with_string_copy = [name for name, code in moving if "rep movs" in code]
assert not with_string_copy, with_string_copy

publishing = [(name, code) for name, code in moving if re.search(r"run_kind<.*OpKind\)[0-7]>", name)]
publishing = [(name, code) for name, code in publishing if ".cold" not in name]
assert len(publishing) == 16, [name for name, _ in publishing]
# A stamp and its three spares.
without_prefetch = [name for name, code in publishing if code.count("prefetchw") < 4]
assert not without_prefetch, without_prefetch

sending = [code for name, code in moving if re.search(r"run_kind<.*OpKind\)8>", name) and ".cold" not in name]
assert len(sending) == 2 and all(code.count("prefetchw") >= 4 for code in sending)

(refill,) = [code for name, code in moving if "::refill_lines(" in name]
assert "prefetcht1" in refill
# The loop with both kinds of store has one prefetch. In the cold loop, that of the tray follows.
assert re.search(r"prefetchnta.*\n(?:(?!.*prefetch).*\n){6}", refill)
assert re.search(r"prefetchnta.*\n(?:.*\n){0,5}.*prefetcht0", refill)

store, store_cold, stream, copy_in_turns = (
    "".join(code for name, code in moving if f"N_AVX2::{copy}(" in name)
    for copy in ("store", "store_cold", "stream", "copy_in_turns")
)
assert "prefetchw" in store and "prefetchw" in copy_in_turns
# Each copy by lines prefetches its turns, and a stream has two of them. A cold source's prefetch comes on top.
in_turns = store.count("prefetcht0")
assert in_turns > 0 and store_cold.count("prefetcht0") > in_turns and stream.count("prefetcht0") > 2 * in_turns
assert re.search(r"prefetcht0 +0x1000\(", copy_in_turns)

# The kinds all_reduce, reduce and reduce_scatter.
reducing = [(name, code) for name, code in publishing if re.search(r"OpKind\)[124]>", name)]
assert len(reducing) == 6, [name for name, _ in reducing]
without_prefetch = [name for name, code in reducing if "prefetcht0" not in code]
assert not without_prefetch, without_prefetch

# The kernels of two 16-bit inputs, for each of the five ops. With one output or two, each prefetches both inputs
# and claims its outputs for a later turn, which makes four prefetches to three claims. Those within a turn come on top.
kernels = [(name, code) for name, code in moving if re.search(r"::reduce_in_vectors<[^,]*Float16,", name)]
assert len(kernels) == 10, [name for name, _ in kernels]
for name, code in kernels:
    assert 0 < 4 * code.count("prefetchw") < 3 * code.count("prefetcht0"), name
