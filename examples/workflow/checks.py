"""A check is a plain function of the answer."""

import re

from sojourn_server.providers import Answer, Fail, Pass

FIGURE = re.compile(r"\d+(?:\.\d+)*")


def figures_are_in_the_notes(answer: Answer) -> Pass | Fail:
    known = FIGURE.findall(answer.assignment.inputs["notes"])
    unknown = [figure for figure in FIGURE.findall(answer.value) if figure not in known]
    return Fail(f"The notes do not say {', '.join(unknown)}.") if unknown else Pass()
