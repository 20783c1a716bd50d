"""Installs packages from conda-forge: conda_install.py PREFIX PIN..."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str, *pins: str) -> None:
    records = await solve(["conda-forge"], pins, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
