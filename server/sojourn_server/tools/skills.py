"""Skills: folders of instructions, in the Agent Skills format, that a model loads on demand."""

import asyncio
import itertools
import json
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from sojourn import v1 as pb
from sojourn_server.config.files import noted
from sojourn_server.core import files
from sojourn_server.errors import StartupError
from sojourn_server.hooks import Context
from sojourn_server.text import valid
from sojourn_server.tools import results
from sojourn_server.tools.skill_file import Skill, read_skill
from sojourn_server.tools.tool import Tool

MAX_SKILLS = 1000
MAX_LISTED_FILES = 200
MAX_DEPTH = 5
MAX_FOLDERS = 10_000
_GENERATED = ("node_modules", "__pycache__")

log = logging.getLogger(__name__)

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


class Skills(dict[str, Skill]):
    """The skills in some folders, by name. One that cannot be read is left out, and reported."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.problems: list[str] = []
        """What was left out and why, in words for the operator."""
        self._files: dict[str, Path] = {}
        for folder in folders:
            for file in self._find(folder.absolute()):
                self._add(file)
        self.tool = Tool(_DEFINITION, self._run, source=_DEFINITION.name, on_crash="retry")

    @property
    def need_tool(self) -> bool:
        """Whether the model has anything to load."""
        return any(skill.for_model or self._others(name) for name, skill in self.items())

    def catalogue(self) -> str:
        """Lists the skills that the model may choose, for its instructions. It may be empty."""
        lines = self.lines().values()
        opening = "When one of these skills fits the task, first call load_skill with its name."
        return "\n".join([opening, *lines]) if lines else ""

    def lines(self) -> dict[str, str]:
        return {name: f"- {name}: {self[name].description}" for name in self._choices()}

    def instructions(self, name: str) -> str:
        """A skill's body, and where its other files are, so that a tool can run its scripts."""
        if not (others := self._others(name)):
            return self[name].body
        heading = (
            f"The skill {name!r} is in the folder {self._files[name].parent}, and its paths are "
            "relative to that. Given `file`, load_skill returns one of its files:"
        )
        lines = [f"- {path}" for path in others[:MAX_LISTED_FILES]]
        more = ["[There are more.]"] if len(others) > MAX_LISTED_FILES else []
        return valid("\n".join([self[name].body, "", heading, *lines, *more]))

    def _choices(self) -> list[str]:
        return [name for name, skill in self.items() if skill.for_model]

    def _others(self, name: str) -> list[str]:
        own = self._files[name]
        paths = (path.relative_to(own.parent) for path in _walk(own.parent) if path != own)
        return [path.as_posix() for path in itertools.islice(paths, MAX_LISTED_FILES + 1)]

    def _find(self, root: Path) -> list[Path]:
        """Looks at the nearest folders first, and never inside a skill."""
        if _is_skill_file(noted(root)):
            return [root]
        found: list[Path] = []
        waiting, seen = deque([(root, 0)]), 0
        while waiting:
            folder, depth = waiting.popleft()
            if (seen := seen + 1) > MAX_FOLDERS:
                self._leave_out(folder, f"the search of {root} ends after {MAX_FOLDERS} folders")
                break
            try:
                children = sorted(noted(folder).iterdir())
                if files := list(filter(_is_skill_file, children)):
                    found += files
                elif depth < MAX_DEPTH:
                    waiting += ((c, depth + 1) for c in children if _is_own(c.name) and c.is_dir())
            except OSError as error:
                if folder is root:
                    raise StartupError(f"cannot read skills at {root}: {error.strerror}") from None
                self._leave_out(folder, error.strerror)
        if not found:
            raise StartupError(f"there is no SKILL.md in {root}, nor in the folders under it")
        return found

    def _add(self, file: Path) -> None:
        try:
            skill = read_skill(noted(file))
        except (OSError, ValueError) as error:
            self._leave_out(file, error.strerror if isinstance(error, OSError) else str(error))
            return
        if first := self._files.get(skill.name):
            if not first.samefile(file):
                self._leave_out(file, f"{first} is also named {skill.name!r}")
        elif len(self) == MAX_SKILLS:
            self._leave_out(file, f"an agent has at most {MAX_SKILLS} skills")
        else:
            self[skill.name], self._files[skill.name] = skill, file

    def _leave_out(self, path: Path, cause: str | None) -> None:
        self.problems.append(valid(f"{path} is left out: {cause}"))
        log.warning("%s", self.problems[-1])

    async def _run(self, arguments_json: str, context: Context) -> pb.ToolResult:
        arguments = json.loads(arguments_json)
        name, file = arguments["name"], arguments.get("file")
        # A skill that only a turn can choose still needs its files.
        if name not in self or not (file or self[name].for_model):
            choices = ", ".join(self._choices()) or "none"
            return results.failed(f"There is no skill {name!r} to load. The skills are: {choices}")
        try:
            if file:
                return results.result([await asyncio.to_thread(self._bundled, name, file)])
            return results.result([await asyncio.to_thread(self.instructions, name)])
        # The error itself is not shown, because it would tell what lies outside the skill.
        except (OSError, ValueError):
            return results.failed(f"The skill {name!r} has no file {file!r} that can be read.")

    def _bundled(self, name: str, file: str) -> results.Part:
        own = self._files[name]
        path = own.parent / file
        if not _is_bundled(own.parent, path) or (path.samefile(own) and not self[name].for_model):
            raise FileNotFoundError(file)
        if path.stat().st_size > results.MAX_RESULT_BYTES:
            return f"[The file is left out: it is over {results.MAX_RESULT_BYTES // 2**20} MiB]"
        whole = results.attachment(path.read_bytes(), None, path.name)
        return files.read(whole).text or whole


def _is_skill_file(path: Path) -> bool:
    return path.name.lower() == "skill.md" and not path.is_dir()


def _is_own(folder: str) -> bool:
    return not folder.startswith(".") and folder not in _GENERATED


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(filter(_is_own, folders))
        paths = (Path(parent, name) for name in sorted(names))
        yield from (path for path in paths if _is_bundled(folder, path))


def _is_bundled(folder: Path, path: Path) -> bool:
    """Says whether a path leads to a plain file inside the folder that is not hidden like .env."""
    root, real = Path(os.path.realpath(folder)), Path(os.path.realpath(path))
    return (
        real.is_relative_to(root)
        and not any(part.startswith(".") for part in real.relative_to(root).parts)
        and os.path.isfile(real)  # noqa: PTH113, since Path raises where it may not look.
    )
