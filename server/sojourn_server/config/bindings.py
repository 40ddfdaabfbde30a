"""The [checks.NAME] and [evidence.NAME] sections."""

from sojourn_server.config.fields import Function, Section


class Check(Section, frozen=True):
    python: Function = None


class Evidence(Section, frozen=True):
    python: Function = None
