"""Copies a dispatch's notebook to /alloc, or refuses it before it waits for a card."""

import json
import os
import re
import sys
from pathlib import Path
from typing import NoReturn

MAX_MIB = 64


def refuse(reason: str) -> NoReturn:
    Path("/alloc/refusal.txt").write_text(reason, encoding="utf-8")
    sys.exit(reason)


def is_notebook(content: bytes) -> bool:
    try:
        notebook = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(notebook, dict) and notebook.get("nbformat") == 4 and isinstance(notebook.get("cells"), list)


def main() -> None:
    if "NOMAD_MEMORY_MAX_LIMIT" not in os.environ:
        refuse(
            "Not run: Nomad ignores memory_max, which leaves a notebook too little RAM. "
            "Run `nomad operator scheduler set-config -memory-oversubscription=true`, and submit it again."
        )
    name = os.environ["NOMAD_META_notebook"]
    if not re.fullmatch(r"[0-9a-f]{32}\.ipynb", name):
        refuse("Not run: the dispatch names no file of the inbox. Submit it with grade.py.")
    try:
        with Path("/inbox", name).open("rb") as file:
            content = file.read((MAX_MIB << 20) + 1)
    except OSError as error:
        refuse(f"Not run: {name} cannot be read from the node's inbox ({error.strerror}). Submit it on that node.")
    if len(content) > MAX_MIB << 20:
        refuse(f"Too large: a notebook may have {MAX_MIB} MiB. Clear its outputs.")
    if not is_notebook(content):
        refuse("Not a notebook: the file is not in Jupyter's format 4. Save it as .ipynb from Jupyter.")
    Path("/alloc/notebook.ipynb").write_bytes(content)


if __name__ == "__main__":
    main()
