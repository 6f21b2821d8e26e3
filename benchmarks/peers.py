"""The engines and tools that Perdure is measured beside, and what each needs installed."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version


@dataclass(frozen=True)
class Peer:
    title: str
    packages: tuple[str, ...] = ()
    # Found on PATH.
    program: str = ""
    program_from: str = ""
    needs_linux: bool = False

    def lacks(self) -> str:
        """How to install what is missing, if anything is."""
        if self.needs_linux and sys.platform != "linux":
            return f"{self.title} is measured on Linux only."
        try:
            for package in self.packages:
                version(package)
        except PackageNotFoundError as error:
            return f"{self.title} needs the package {error.name}: `pip install -e '.[bench]'`."
        if self.program and not shutil.which(self.program):
            return f"{self.title} needs `{self.program}` on PATH: `{self.program_from}`."
        return ""

    def versions(self) -> list[str]:
        found = [f"{package} {version(package)}" for package in self.packages[:1]]
        if self.program:
            said = subprocess.run([self.program, "--version"], capture_output=True, text=True)
            # Temporal's command gives its own version first, and its server's after that.
            if number := re.search(r"(?:.*Server )?(\d+\.\d[\d.]*)", said.stdout):
                found.append(f"{self.program} {number[1]}")
        return found


PEERS = {
    "dbos": Peer("DBOS", ("dbos", "uvloop")),
    "absurd": Peer("Absurd", ("absurd-sdk", "absurdctl")),
    "temporal": Peer(
        "Temporal",
        ("temporalio", "uvloop"),
        "temporal",
        "micromamba install -c conda-forge temporalio-cli",
    ),
    "restate": Peer(
        "Restate",
        ("restate-sdk", "aiohttp", "hypercorn", "uvloop"),
        "restate-server",
        "npm install --global --ignore-scripts @restatedev/restate-server",
        needs_linux=True,
    ),
    "flowa": Peer("flowa", (), "flowa", "pipx install flowa-core"),
    "doit": Peer("doit", ("doit",)),
    "apscheduler": Peer("APScheduler", ("apscheduler",)),
}
