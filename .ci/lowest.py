"""Prints each dependency's lowest declared version, as constraints for pip."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
required = project["dependencies"] + [
    each for name in extras.keys() - {"all", "dev"} for each in extras[name]
]
for requirement in sorted({*required, *extras["dev"]}):
    if bound := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)[^;]*(;.*)?", requirement):
        print(f"{bound[1]}=={bound[2]}{bound[3] or ''}")
    elif requirement in required:
        sys.exit(f"{requirement} declares no lowest version.")
