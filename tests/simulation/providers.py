"""Workflows of any shape, and the providers behind them, which come and go."""

import json
from types import SimpleNamespace

from msgspec import structs

from sojourn import v1 as pb
from sojourn_server.config.workflows import Step, Workflow
from sojourn_server.core.effects import Failed
from sojourn_server.core.workflows import definitions
from sojourn_server.core.workflows.providers import CheckAnswer, EnterAttempt
from sojourn_server.effects import providers
from sojourn_server.errors import Code, Fault
from sojourn_server.providers import ProviderRefused, ProviderUnavailable
from sojourn_server.providers.readings import Judged
from tests.simulation.configs import NUMBER_SCHEMA, STEP_TOOLS, TIGHT
from tests.simulation.models import at_once

STEPS = ("a", "b", "c", "d")
_CHECKS = ("lint", "judge")
_EVIDENCE = ("notes", "prices")
_REQUIRED = "library"
RUNNERS = {EnterAttempt: providers.enter, CheckAnswer: providers.check}
_VERDICTS = [pb.VERDICT_ALLOW] * 3 + [pb.VERDICT_REVIEW, pb.VERDICT_BLOCK]


def subject(attempt, answer):
    """What a check says that it judged, so that the journal shows it."""
    return json.dumps([attempt, answer])


class Providers:
    """Stands where the server's bindings do, under its own runners for entries and checks."""

    def __init__(self, world):
        self._world, self._chance = world, world.chance
        self.missing = set()
        self._trouble_rate = world.chance.choice([0.1, 0.3])

    def heal(self):
        self.missing.clear()
        self._trouble_rate = 0

    def problem(self, pin):
        return f"{pin.provider} is not bound" if pin.provider in self.missing else None

    def change(self):
        """Unbinds or binds a provider, and returns its name."""
        name = self._chance.choice([*sorted(self.missing) * 6, *_CHECKS, *_EVIDENCE, _REQUIRED])
        self.missing ^= {name}
        return name

    def any_workflow(self, agents):
        """A definition and its pins."""
        chance, names = self._chance, STEPS[: self._chance.randint(1, len(STEPS))]
        steps = {name: self._step(names[:index], agents) for index, name in enumerate(names)}
        if chance.random() < 0.5:
            steps = {
                name: self._varied(name, step, names[: names.index(name)])
                for name, step in steps.items()
            }
        output, most = chance.choice(["", *names]), chance.choice([1, 2, 100])
        budget = {"max_tokens": chance.choice([100, 600])} if self._world.kind in TIGHT else {}
        config = SimpleNamespace(
            workflows={"any": Workflow(steps=steps, output=output, max_parallel=most, **budget)},
            agents=agents,
        )
        pins = [pb.Pin(provider=name) for name in _EVIDENCE]
        for agent in ("", *agents):
            pins.append(pb.Pin(provider=_REQUIRED, participant=agent))
            pins += [
                pb.Pin(provider=name, participant=agent, requires=self._some([_REQUIRED], 0.4))
                for name in _CHECKS
            ]
        return definitions.configured(config, "any"), pins

    def _some(self, items, rate):
        return tuple(item for item in items if self._chance.random() < rate)

    def _step(self, earlier, agents):
        chance = self._chance
        sources = [
            *self._some(["input", "input.key", "input.none?"], 0.2),
            *self._some(["input.none"], 0.02),
            *(f"steps.{name}" for name in self._some(earlier, 0.25)),
            *(f"evidence.{name}{chance.choice(['', '?'])}" for name in self._some(_EVIDENCE, 0.3)),
        ]
        return Step(
            participant=chance.choice(list(agents)),
            task=self._world.word(),
            inputs={f"input{index}": source for index, source in enumerate(sources)},
            after=self._some(earlier, 0.15),
            output_schema=NUMBER_SCHEMA if chance.random() < 0.15 else "",
            checks=self._some(_CHECKS, 0.65),
            attempts=chance.choice([1, 3, 5]),
        )

    def _varied(self, name, step, earlier):
        """Makes it a call, a map, a branch or one that may fail, or several of these."""
        chance = self._chance
        keys = {"allow_failure": chance.random() < 0.2, "attempts": chance.choice([1, 1, 2])}
        if chance.random() < 0.6:
            keys |= {"participant": "", "task": "", "tool": STEP_TOOLS[name], "output_schema": ""}
            keys |= {"inputs": step.inputs | {"n": "input.n"}, "checks": self._some(_CHECKS, 0.2)}
        if chance.random() < 0.4:
            lists = ["input.list"] * 9 + ["input.empty", "input.key", "input.none?"]
            keys |= {"for_each": chance.choice(lists), "max_parallel": chance.choice([None, 1, 2])}
        if chance.random() < 0.3:
            ends = [f"status.{each}.{end}" for each in earlier for end in ("completed", "failed")]
            keys["when"] = chance.choice(["input.yes", "input.no", *ends])
        return structs.replace(step, **keys)

    def outcome(self, effect):
        """Runs the server's own runner, which never has to wait here."""
        try:
            return at_once(RUNNERS[type(effect)](self, effect, None))
        except Fault as fault:
            return Failed(fault.failure)

    def _reach(self, *pins):
        for pin in pins:
            if self.problem(pin) or self._chance.random() < self._trouble_rate:
                raise ProviderUnavailable(pin.provider, "not now")

    async def acquire(self, pin, assignment):
        self._reach(pin)
        value, absent = self._world.word(), self._chance.random() < 0.1
        citation = pb.Citation(
            provider=pin.provider,
            detail=value,
            immutable=self._chance.random() < 0.5,
            absent=absent,
        )
        return None if absent else json.dumps(value), citation

    async def admit(self, pin, assignment):
        if self._chance.random() < self._trouble_rate / 10:
            raise ProviderRefused("not ever")

    async def check(self, pin, answer, required):
        if self._chance.random() < self._trouble_rate / 3:
            raise Fault(Code.INTERNAL, "INTERNAL", "it broke")
        self._world.charge("judge", output_tokens=3)
        self._reach(pin, *required)
        if self._chance.random() < self._trouble_rate:
            self._world.change_provider()  # with the verdict on its way
        verdict = self._chance.choice(_VERDICTS)
        return Judged(verdict, subject(answer.assignment.attempt, answer.value), pb.Usage())
