"""extract.py ROOT OUTPUT: writes each C++ block of the manual to OUTPUT/PAGE/HEADING.inc, for manual_test.cc.

A second block under one heading is HEADING-2.inc. It fails if manual_test.cc leaves a block out.
"""

import re
import sys
from collections import Counter
from pathlib import Path

root, output = map(Path, sys.argv[1:])
harness = (root / "tests/manual/manual_test.cc").read_text()
for page in [root / "README.md", *sorted((root / "docs").glob("*.md"))]:
    heading, seen = "", Counter()
    for match in re.finditer(r"^#+ ([^\n]+)$|^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        title, language, code = match.groups()
        heading = re.sub(r"\W+", "-", title.lower()).strip("-") if title else heading
        if language != "cpp":
            continue
        seen[heading] += 1
        name = f"{page.stem}/{heading}{f'-{seen[heading]}' if seen[heading] > 1 else ''}.inc"
        if page.stem == "README":
            name = "readme.cc"
        elif f'#include "{name}"' in harness:
            code = re.sub(r"^#include .*", "", code, flags=re.MULTILINE)
        else:
            sys.exit(f"{page} has a block that tests/manual/manual_test.cc does not run: {name}")
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text(code)
