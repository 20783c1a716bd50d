"""Prints the licences and notices of the crates that the `tidemark` binary is built from."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

NOTICE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
ROOT = Path(__file__).resolve().parent.parent


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=ROOT, encoding="utf-8")


def linked_crates() -> list[dict[str, Any]]:
    tree = cargo("tree", "--package=tidemark", "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    crates = json.loads(cargo("metadata", "--format-version=1"))["packages"]
    return [
        crate for crate in crates if crate["source"] and (crate["name"], f"v{crate['version']}") in linked
    ]


def notice_files(crate: dict[str, Any]) -> list[Path]:
    # Subfolders too: a -sys crate holds a C library, with licences of its own.
    paths = Path(crate["manifest_path"]).parent.rglob("*")
    return sorted(
        path for path in paths if path.is_file() and NOTICE.match(path.name) and path.suffix != ".rs"
    )


def main() -> None:
    print("Tidemark is built from these crates. Where one offers a choice of licences, all are reproduced.\n")
    holders: defaultdict[str, list[str]] = defaultdict(list)
    for crate in linked_crates():
        name, files = f"{crate['name']} {crate['version']}", notice_files(crate)
        print(f"{name}: {crate['license'] or 'see below'}")
        if not files:
            authors = ", ".join(crate["authors"]) or "its authors"
            print(f"    By {authors}. It ships no licence file; the standard text applies.")
        for path in files:
            text = path.read_text(encoding="utf-8", errors="replace").strip()
            holders[text].append(f"{name}: {path.relative_to(Path(crate['manifest_path']).parent)}")
    for text, names in holders.items():
        print("", "=" * 80, *names, "-" * 80, text, sep="\n")


if __name__ == "__main__":
    main()
