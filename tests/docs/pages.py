"""The manual's pages, and the examples on them."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\S+\.(?:py|yaml))\s")

# Bash reads a page as a user's shell would. With no PATH it runs nothing, and reports each command.
RECORDER = r"""
set -eu
exec 3>&1
real_python=$1 PATH=/nowhere
record() { printf '%s\0' "$@" >&3; printf '\1' >&3; }
command_not_found_handle() { record "$@"; }
source() { :; }
python() { if [[ $1 == -c ]]; then "$real_python" "$@"; else record python "$@"; fi; }
launch/install.sh() { record launch/install.sh "$@"; }
launch/quickstart.sh() { record m2m train "$@"; }
launch/test.sh() { record pytest "$@"; }
launch/torchrun.sh() { record m2m train --ranks "${RANKS:-gpu}" "$@"; }
"""


def blocks(page, language):
    return [text for name, text in FENCE.findall(page.read_text()) if name == language]


def write_files(page, folder):
    """A block whose first line is a comment that names a file is that file."""
    for _, text in FENCE.findall(page.read_text()):
        if name := FILE_NAME.match(text):
            path = folder / name[1]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def prose(page):
    return FENCE.sub("", page.read_text())


def commands(page):
    """The words of each command, after variables, quotes and patterns in the current folder."""
    # A block that starts with an option is a part of some other program's command.
    script = "".join(text for text in blocks(page, "bash") if not text.startswith("--"))
    bash = ["bash", "-c", RECORDER + script, page.name, sys.executable]
    records = subprocess.run(bash, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [record.split("\0")[:-1] for record in records.split("\1")[:-1]]
