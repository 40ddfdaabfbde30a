"""Unpacks the first release's manual, examples, tests and SDK from the git history."""

import io
import re
import subprocess
import tarfile
from pathlib import Path

COMMIT = "ff63636"
_PARTS = ["README.md", "client", "docs", "examples", "pyproject.toml", "tests"]
_RENAMINGS = {
    r"\bimport sojourn\b": "import first_sdk as sojourn",
    r"\bfrom sojourn\b": "from first_sdk",
    r'"sojourn\.(?=[_{])': '"first_sdk.',
}


def unpack(repository: Path, folder: Path) -> None:
    """Its server is left out, and its SDK cannot be imported, so today's serve in their place."""
    git = subprocess.run(["git", "archive", COMMIT, *_PARTS], cwd=repository, capture_output=True)
    assert git.returncode == 0, f"this needs a clone with its history: {git.stderr.decode()}"
    with tarfile.open(fileobj=io.BytesIO(git.stdout)) as archive:
        for member in archive:
            if content := archive.extractfile(member):
                (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read())


def use_its_sdk(folder: Path) -> None:
    """Renames the SDK, so that it can share a process with the server, which imports today's."""
    package = (folder / "client/sojourn").rename(folder / "first_sdk")
    for path in [*package.rglob("*.py"), *folder.glob("tests/**/*.py"), *folder.rglob("*.md")]:
        text = path.read_text(encoding="utf-8")
        for old, new in _RENAMINGS.items():
            text = re.sub(old, new, text)
        if path.name.endswith("_pb2.py"):
            # Protobuf allows one schema of a name. The calls' paths are in other files, and stay.
            text = re.sub(r"AddSerializedFile.*", _under_another_name, text)
        path.write_text(text, encoding="utf-8")


def _under_another_name(schema: re.Match[str]) -> str:
    return re.sub(r"(sojourn[./])v1", r"\1v0", schema[0])
