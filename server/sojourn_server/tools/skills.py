"""Skills: folders of instructions, in the Agent Skills format, that a model loads on demand."""

import asyncio
import itertools
import json
import mimetypes
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sojourn import v1 as pb
from sojourn_server.errors import StartupError
from sojourn_server.hooks import Context
from sojourn_server.text import valid
from sojourn_server.tools import results
from sojourn_server.tools.tool import Tool

MAX_SKILLS = 1000
MAX_SKILL_BYTES = 2**20
MAX_LISTED_FILES = 200
_FIELD_LIMITS = {"name": 64, "description": 4096}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*(?=\n)(.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)

_DEFINITION = pb.ToolDefinition(
    name="load_skill",
    description="Returns a skill's instructions, or one of the files that come with it.",
    parameters_json=json.dumps(
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": "The skill's name."},
                "file": {
                    "type": "string",
                    "description": "A path within the skill. Leave it out for the instructions.",
                },
            },
            "required": ["name"],
            "additionalProperties": False,
        }
    ),
)


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    body: str


class Skills(dict[str, Skill]):
    """The skills in some folders, by name. Each folder is one skill, or holds one per subfolder."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        try:
            for folder in folders:
                for file in _find(folder):
                    self._add(file)
        except OSError as error:
            raise StartupError(
                f"cannot read skills at {error.filename}: {error.strerror}"
            ) from None
        self.tool = Tool(_DEFINITION, self._run, source=_DEFINITION.name, on_crash="retry")

    def catalogue(self) -> str:
        """Lists the skills for the model's instructions. With no skills, it is empty."""
        lines = [f"- {skill.name}: {skill.description}" for skill in self.values()]
        opening = "When one of these skills fits the task, first call load_skill with its name."
        return "\n".join([opening, *lines]) if lines else ""

    def _add(self, file: Path) -> None:
        try:
            skill = _parse(file)
        except UnicodeDecodeError:
            raise StartupError(f"{file} is not UTF-8 text: save it as UTF-8") from None
        except ValueError as error:
            raise StartupError(f"{file}: {error}") from None
        first = self._files.setdefault(skill.name, file)
        if not first.samefile(file):
            raise StartupError(f"{file}: {first} is also named {skill.name!r}")
        self[skill.name] = skill
        if len(self) > MAX_SKILLS:
            raise StartupError(f"{file}: an agent has at most {MAX_SKILLS} skills")

    async def _run(self, arguments_json: str, context: Context) -> pb.ToolResult:
        arguments = json.loads(arguments_json)
        name, file = arguments["name"], arguments.get("file")
        if name not in self:
            return results.failed(f"There is no skill {name!r}, only: {', '.join(self)}")
        try:
            if file:
                part = await asyncio.to_thread(_bundled, self._files[name].parent, file)
            else:
                part = await asyncio.to_thread(self._instructions, name)
        # The error itself is not shown, because it would reveal the server's paths.
        except (OSError, ValueError):
            return results.failed(f"The skill {name!r} has no file {file!r} that can be read.")
        return results.result([part])

    def _instructions(self, name: str) -> str:
        own = self._files[name]
        others = (path for path in _walk(own.parent) if path != own)
        listed = [
            f"- {path.relative_to(own.parent).as_posix()}"
            for path in itertools.islice(others, MAX_LISTED_FILES)
        ]
        heading = "\nFiles of this skill, which load_skill returns given `file`:"
        return "\n".join([self[name].body, heading, *listed]) if listed else self[name].body


def _find(folder: Path) -> list[Path]:
    found = _skill_files(folder) or [
        file
        for child in sorted(folder.iterdir())
        if child.is_dir() and not child.name.startswith(".")
        for file in _skill_files(child)
    ]
    if not found:
        raise StartupError(f"there is no SKILL.md in {folder}, nor in the folders directly in it")
    return found


def _skill_files(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.name.lower() == "skill.md" and not p.is_dir())


def _parse(file: Path) -> Skill:
    if file.stat().st_size > MAX_SKILL_BYTES:
        raise ValueError(f"it is over {MAX_SKILL_BYTES // 2**20} MiB; move detail to other files")
    text = file.read_text(encoding="utf-8-sig")
    if not (match := _FRONT_MATTER.match(text)):
        raise ValueError("it must begin with `name` and `description` between two lines of ---")
    # Leading blank lines make the line numbers in YAML's errors match the file.
    fields = _fields("\n" * text.count("\n", 0, match.start(1)) + match[1])
    for key, limit in _FIELD_LIMITS.items():
        if not 0 < len(fields.get(key, "")) <= limit:
            raise ValueError(f"the front matter needs `{key}`, a text of 1 to {limit} characters")
    return Skill(fields["name"], fields["description"], text[match.end() :].strip())


def _fields(front_matter: str) -> dict[str, str]:
    """Returns the keys that hold text, in lower case, each with its text on one line."""
    import yaml

    try:
        # Text that was pasted from a web page often holds no-break spaces.
        front_matter = front_matter.replace("\N{NO-BREAK SPACE}", " ")
        # BaseLoader reads every value as text, even `name: 2048`.
        table = yaml.load(front_matter, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        advice = ". Put quotes round a value with a colon" if "mapping values" in problem else ""
        raise ValueError(f"the front matter is not valid YAML: {problem}{advice}") from None
    return {
        key.lower(): " ".join(valid(value).split())
        for key, value in (table.items() if isinstance(table, dict) else ())
        if isinstance(value, str)
    }


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(files))
        yield from (path for path in paths if _is_bundled(folder, path))


def _is_bundled(folder: Path, path: Path) -> bool:
    """Says whether a path leads to a plain file inside the folder that is not hidden like .env."""
    root, real = Path(os.path.realpath(folder)), Path(os.path.realpath(path))
    return (
        real.is_relative_to(root)
        and not any(part.startswith(".") for part in real.relative_to(root).parts)
        and real.is_file()
    )


def _bundled(folder: Path, file: str) -> results.Part:
    path = folder / file
    if not _is_bundled(folder, path):
        raise FileNotFoundError(file)
    with path.open("rb") as stream:
        data = stream.read(results.MAX_RESULT_BYTES)
    if b"\0" in data:
        return results.attachment(data, mimetypes.guess_type(path.name)[0])
    return data.decode("utf-8-sig", "replace")
