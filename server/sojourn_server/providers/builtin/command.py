"""A check by a command's exit status."""

from collections.abc import Mapping
from typing import Any

import msgspec

from sojourn_server.config import Config
from sojourn_server.config.commands import instance_name, with_instance
from sojourn_server.core.workflows import placeholders
from sojourn_server.hooks import Answer, Assignment
from sojourn_server.providers.base import CheckProvider, Required
from sojourn_server.providers.builtin.configured import Configured
from sojourn_server.providers.builtin.folders import fixed_folder, working_folder
from sojourn_server.providers.builtin.processes import Runner, ending
from sojourn_server.providers.results import Fail, Pass, ProviderRefused, Verdict
from sojourn_server.tools.secrets import Secrets

_FEEDBACK_CHARACTERS = 12_000
# Far more is kept than is shown, so that secrets are hidden before a cut can halve one.
_KEPT_BYTES = 256 * 1024


class Command(Configured, CheckProvider):
    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config, name)
        section, self._secrets = config.checks[name], Secrets()
        self._config, self._command, self._cwd = config, section.command, section.cwd
        self._timeout = section.timeout
        self._env = self._secrets.env(section)
        self._runner = Runner(fixed_folder(config, section.cwd), _KEPT_BYTES, merge=True)

    async def admit(self, pin: Any, assignment: Assignment) -> None:
        """No answer could mend a value that the command cannot be given."""
        look_up = placeholders.among(assignment.input, assignment.inputs)
        try:
            placeholders.fill_folder(self._cwd, look_up)
            placeholders.fill_command(self._command, look_up)
        except placeholders.Unfit as error:
            raise ProviderRefused(str(error)) from None

    async def check(self, pin: Any, answer: Answer, required: Mapping[str, Required]) -> Verdict:
        value = answer.value
        given = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        assignment = answer.assignment
        look_up = placeholders.among(assignment.input, assignment.inputs)
        try:
            name = instance_name(assignment.context.tenant, assignment.context.session_id)
            named = with_instance(self._command, name)
            command = placeholders.fill_command(named, look_up)
            cwd = working_folder(self._config, self._cwd, look_up, assignment.context)
        except placeholders.Unfit as error:
            # The inputs were admitted, so this is the check's evidence, which the answer made.
            return Fail(f"the command could not be run: {error}")
        own = {
            "SOJOURN_INSTANCE": assignment.context.session_id,
            "SOJOURN_STEP": assignment.step,
            "SOJOURN_ITEM_INDEX": "" if assignment.index is None else str(assignment.index),
            "SOJOURN_ATTEMPT": str(assignment.attempt),
        }
        # A command that runs the answer may hang or crash because of it, which the model can mend.
        status, written, _ = await self._runner.run(
            command, self._env | own, given, cwd, self._timeout
        )
        if status == 0:
            return Pass()
        output = self._secrets.hide(written.decode(errors="replace")).strip()
        if len(output) > _FEEDBACK_CHARACTERS:
            output = "…" + output[-_FEEDBACK_CHARACTERS:]
        if status is None or status < 0 or not output:
            output = f"{output}\nthe command {ending(status, self._timeout)}".strip()
        return Fail(output)
