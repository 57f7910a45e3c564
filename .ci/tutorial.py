"""Follow docs/tutorial.md in the working directory: write its files and run its commands."""

import re
import subprocess
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"

for language, block in re.findall(r"^```(\w+)\n(.*?)^```$", PAGE.read_text(), re.M | re.S):
    if language != "console":
        Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
        continue
    for command in re.findall(r"^\$ (.*)", block, re.M):
        print(f"$ {command}", flush=True)
        subprocess.run(command, shell=True, check=True)
