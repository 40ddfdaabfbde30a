"""Providers that a test controls, and a client's view of one instance."""

import asyncio
import json
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.providers import CheckProvider, EvidenceProvider, Pass, Value
from tests.harness import command, until

LATER = {"bind_later": True}


def step(task="Write.", **keys):
    return {"participant": "default", "task": task, **keys}


def one_step(**keys):
    """The workflow "w", whose one step is "a"."""
    return {"w": {"steps": {"a": step(**keys)}, "output": "a"}}


def flow(**steps):
    """The workflow "w", whose output has every step's."""
    return {"w": {"steps": steps}}


def inputs_of(request):
    return json.JSONDecoder().raw_decode(request.text.partition("Inputs:\n")[2])[0]


@dataclass
class Instance:
    client: object
    id: str = "i"

    @classmethod
    async def open(cls, client, given=None, id="i", name="w"):
        await client.StartWorkflow(name=name, session_id=id, input_json=json.dumps(given))
        return cls(client, id)

    async def read(self):
        return (await self.client.GetWorkflow(session_id=self.id)).workflow

    async def until(self, condition):
        def holds(workflow):
            nonlocal latest
            latest, met = workflow, condition(workflow)
            assert met or not workflow.HasField("result"), f"it ended first: {workflow}"
            return met

        latest = None
        try:
            return await until(self.read, holds)
        except TimeoutError:
            raise AssertionError(f"it is stuck: {latest}") from None

    async def ended(self):
        if (workflow := await self.read()).HasField("result"):
            return workflow
        stream = await self.client.attach(self.id, after_seq=workflow.last_seq)
        await stream.result()
        stream.call.cancel()
        return await self.read()

    async def output(self):
        result = (await self.ended()).result
        assert result.status == pb.TURN_STATUS_COMPLETED, result
        return json.loads(result.output_json)

    async def failure(self):
        result = (await self.ended()).result
        assert result.status == pb.TURN_STATUS_FAILED, result
        return result.failure

    async def waits(self, words=""):
        """The instance, once one of its waits gives a reason with these words."""
        return await self.until(lambda workflow: any(words in w.reason for w in workflow.waits))

    async def submit(self, **kind):
        ack = await self.client.submit(command(**kind), self.id)
        assert not ack.HasField("failure"), ack

    async def review(self, decision=pb.DECISION_APPROVE, comment=""):
        (wait,) = (await self.waits()).waits
        await self.submit(review={"wait_id": wait.id, "decision": decision, "comment": comment})
        return wait

    async def hibernated(self):
        await self.client.until(lambda session: session.hibernated, self.id)


class Controlled:
    """Answers with `results` in turn, the last one for ever. `hold` stops it in one method."""

    def __init__(self, *results, hold="", requires=()):
        self.results, self.hold, self.names = list(results) or [self.usual], hold, requires
        self.up = self.accepting = True
        self.asked = []
        self.entered, self.release = asyncio.Event(), asyncio.Event()
        self.cleaned = False

    def set(self, **changes):
        vars(self).update(changes)
        self.notify()

    def available(self):
        return self.up

    def accepts(self, pin):
        return self.accepting

    async def pin(self, settings):
        await self._pass("pin")
        return settings

    async def _pass(self, method):
        if method == self.hold:
            self.entered.set()
            try:
                await self.release.wait()
            except asyncio.CancelledError:
                for _ in range(200):  # Cleaning up takes longer than one turn of the loop.
                    await asyncio.sleep(0)
                self.cleaned = True
                raise

    async def _answer(self, method, *asked):
        self.asked.append(asked)
        result = self.results.pop(0) if len(self.results) > 1 else self.results[0]
        await self._pass(method)
        if isinstance(result, BaseException):
            raise result
        return result


class Check(Controlled, CheckProvider):
    usual = Pass()

    def requires(self, pin):
        return self.names

    async def check(self, pin, answer, required):
        return await self._answer("check", pin, answer, required)


class Evidence(Controlled, EvidenceProvider):
    usual = Value("a fact")

    async def acquire(self, pin, assignment):
        return await self._answer("acquire", pin, assignment)
