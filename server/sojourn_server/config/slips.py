"""Finds the placeholders and inputs of a workflow that cannot mean what they were meant to."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from sojourn_server.config.commands import INSTANCE, PLACEHOLDER, is_word
from sojourn_server.config.mistakes import nearest
from sojourn_server.config.settings import Config
from sojourn_server.config.workflows import Step, Workflow

# A dollar sign marks a shell's variable, unless a name such as `steps.a` follows.
_BRACES = re.compile(r"(\$?)\{ *([\w-]+)((?:\.[\w-]+)*) *\}")


def slips(config: Config, workflow: Workflow, step: Step) -> Iterator[str]:
    checks = [config.checks[name] for name in step.checks]
    settings = workflow.participant(step.participant).settings
    questions = (settings.get(name, {}).get("question") for name in step.checks)
    prose = [
        step.task,
        *(c.approval for c in checks),
        *(q for q in questions if isinstance(q, str)),
    ]
    words = [step.cwd, *step.command, *(text for c in checks for text in (c.cwd, *c.command))]
    taken = [name for check in checks for name in check.evidence]
    names = [*step.input_names, *taken]
    sources = step.sound_sources
    for name in (*(source.name for source in sources if source.kind == "evidence"), *taken):
        evidence = config.evidence[name]
        words += (evidence.file, evidence.root, evidence.url, evidence.git, *evidence.paths)

    paths = [source.path for source in sources if source.kind == "input"]
    for match in PLACEHOLDER.finditer("\n".join([*prose, *words])):
        root, *path = match[1].split(".")
        if root == "input":
            paths.append(path)
        elif path and path[0] not in names:
            problem = f"{{inputs.{path[0]}}} names none of its inputs, and stays as it is"
            yield problem + nearest(path[0], names)
    yield from filter(None, (_ruled_out(workflow.input_schema, path) for path in paths))
    if any(INSTANCE in text for text in prose):
        yield f"{INSTANCE} names a folder, and stays as it is in a task or a question"
    # The braces of a script are its own.
    for text in (*prose, *(word for word in words if is_word(_BRACES.sub("", word)))):
        for match in _BRACES.finditer(text):
            if advice := _advice(match, workflow, names):
                yield f"{match[0].lstrip('$')} is no placeholder, and stays as it is: {advice}"


def _advice(match: re.Match[str], workflow: Workflow, names: Collection[str]) -> str | None:
    dollar, root, keys = match.groups()
    if PLACEHOLDER.search(match[0]) or (dollar and not keys) or match[0] == INSTANCE:
        return None
    if root in ("input", "inputs"):
        return f"write {{{root}{keys}}}" if keys else None
    if root in names:
        return f"write {{inputs.{root}{keys}}}"
    is_step = root in ("steps", "status") and keys[1:].partition(".")[0] in workflow.steps
    if is_step or (root == "evidence" and keys):
        return f'add inputs.NAME = "{root}{keys}", and write {{inputs.NAME}}'
    return None


def _ruled_out(schema: Any, path: list[str]) -> str | None:
    """It follows only `properties` and `items`, and so reports nothing that could be there."""
    with contextlib.suppress(ValueError):
        schema = json.loads(schema) if isinstance(schema, str) else schema
    for key in path:
        if not isinstance(schema, dict) or {"patternProperties", "prefixItems"} & schema.keys():
            break
        known = schema.get("properties", {})
        if schema.get("type") == "array":
            schema = schema.get("items")
        elif key not in known and schema.get("additionalProperties") is False:
            problem = f"input.{'.'.join(path)} is never there: the input_schema has no {key!r}"
            return problem + nearest(key, known)
        else:
            schema = known.get(key)
    return None
