"""Fails unless a wheel holds each file of the package once, and nothing else.

The package is put together from six folders, and a slip there shows only once it is installed.
"""

import os
import sys
import zipfile
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"


def main(wheel: str) -> int:
    expected = Counter(
        Path(folder, name).relative_to(SOURCE).as_posix()
        for folder, _, names in os.walk(SOURCE, followlinks=True)
        for name in names
        if Path(folder).name != "__pycache__" and not name.startswith(".")
    )
    with zipfile.ZipFile(wheel) as archive:
        found = Counter(name for name in archive.namelist() if ".dist-info/" not in name)
    problems = [f"The wheel lacks {name}" for name in expected - found]
    problems += [f"The wheel has a stray {name}" for name in found - expected]
    print("\n".join(problems) or f"The wheel holds the package's {len(found)} files.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
