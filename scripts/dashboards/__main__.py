"""`write` makes the JSON files anew. `check` wants them current and valid, and needs the `grafana` venv."""

import argparse
import json
import sys
from pathlib import Path

from . import schema
from .boards import BOARDS

FOLDER = Path(__file__).resolve().parents[2] / "helm/tidemark/dashboards"


def faults(folder: Path) -> list[str]:
    found = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    stale = [name for name in sorted({*found, *BOARDS}) if found.get(name) != BOARDS.get(name)]
    return [f"{name}.json is not what `python3 -m scripts.dashboards write` makes" for name in stale] + [
        fault for name, board in found.items() for fault in schema.dashboard_faults(board, name)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["write", "check"])
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    if arguments.action == "write":
        for name, board in BOARDS.items():
            (arguments.folder / f"{name}.json").write_text(json.dumps(board, indent=2) + "\n")
    elif found := faults(arguments.folder):
        sys.exit("\n".join(found))


main()
