"""Each peer's environment, built from its file in pins/: a venv, or npm packages and Node."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.rig import ROOT

PINS = {path.stem: path for path in sorted(Path(__file__).with_name("pins").iterdir())}
PEERS = list(PINS)
NODE_PEERS = [name for name in PEERS if PINS[name].suffix == ".json"]
PYTHON_PEERS = [name for name in PEERS if name not in NODE_PEERS]

CACHE = Path(os.environ.get("PEERS_CACHE", ROOT / ".cache/peers")).absolute()
NODE_VERSION = "22.22.3"
NODE_PREFIX = CACHE / f"node-{NODE_VERSION}"
NODE = NODE_PREFIX / "bin/node"
HOW_TO_GET_NODE = (
    "Restate and pi-durable run on Node 22, which micromamba installs from conda-forge. Put "
    "micromamba on PATH: https://mamba.readthedocs.io/en/latest/installation/"
    "micromamba-installation.html"
)


def can_run_node() -> bool:
    return NODE.exists() or shutil.which("micromamba") is not None


def install(name: str) -> Path:
    """Builds the peer's environment if it is missing or stale, and gives its folder."""
    folder, pins = CACHE / name, PINS[name].read_text()
    stamp = folder / "built-from.txt"
    if name in NODE_PEERS and not NODE.exists():
        _install_node()
    if not stamp.exists() or stamp.read_text() != pins:
        print(f"Installing {name} into {folder}", file=sys.stderr)
        (_install_packages if name in NODE_PEERS else _install_venv)(name, folder)
        stamp.write_text(pins)
    return folder


def _install_venv(name: str, folder: Path) -> None:
    base = sys.executable
    if name == "aegra" and sys.version_info < (3, 12):
        base = os.environ.get("AEGRA_PYTHON") or sys.exit(
            "Aegra needs Python 3.12 or later: set AEGRA_PYTHON to such an interpreter."
        )
    subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip"]
    subprocess.run([*pip, "install", "-q", "--no-deps", "-r", PINS[name]], check=True)


def _install_node() -> None:
    if not can_run_node():
        sys.exit(HOW_TO_GET_NODE)
    options = f"--quiet --yes --channel conda-forge nodejs={NODE_VERSION}".split()
    subprocess.run(["micromamba", "create", "--prefix", NODE_PREFIX, *options], check=True)


def _install_packages(name: str, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shutil.copy(PINS[name], folder / "package.json")
    # No package needs its install script, and one of Restate's would report the install.
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    command = ["npm", "install", "--ignore-scripts", *quiet]
    env = os.environ | {"PATH": f"{NODE.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(command, cwd=folder, env=env, stdout=sys.stderr, check=True)
