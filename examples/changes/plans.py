"""Two changes with one name would share a worktree, and two to one file could conflict."""

from sojourn_server.providers import Answer, Fail, Pass


def changes_are_apart(answer: Answer) -> Pass | Fail:
    changes = answer.value["changes"]
    for key in ("name", "file"):
        if len({change[key] for change in changes}) < len(changes):
            return Fail(f"Give each change a {key} of its own.")
    return Pass()
