"""Reads an agent's `instructions_file`."""

from pathlib import Path
from typing import Any

from sojourn_server.config import files

MAX_BYTES = 256 * 1024


def take_from_file(place: str, agent: dict[str, Any], folder: str) -> None:
    """Sets `instructions` in an agent's table, where that names a file. Raises ValueError."""
    if not isinstance(name := agent.get("instructions_file"), str) or not name:
        return
    if agent.get("instructions"):
        raise ValueError(f"{place}: give either instructions or instructions_file")
    try:
        agent["instructions"] = _text_of(files.noted(Path(folder, Path(name).expanduser())))
    except OSError as error:
        raise ValueError(f"{place}.instructions_file: {name!r}: {error.strerror}") from None
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{place}.instructions_file: {name!r}: {error}") from None


def _text_of(path: Path) -> str:
    # Opening a pipe would wait for ever.
    if path.exists() and not path.is_file():
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 1024} KiB")
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError("it is not UTF-8 text: save it as UTF-8")
    if not text:
        # An editor may empty a file as it saves it, and no session should follow that.
        raise ValueError("it is empty")
    return text
