"""No sequence of a weak caller's commands gains a tool, a provider, a limit or a budget.

The judge knows only what the backend asked for and what the model was sent, never the core's own
account. NARROWING_SEEDS=500 runs more seeds.
"""

import os
import random
import re

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.core import policy
from sojourn_server.core.delegation import subagents
from sojourn_server.core.session import budgets, lifecycle, spec
from sojourn_server.core.turn import commands
from sojourn_server.testing import Call, Reply
from tests.harness import command, reason, send, steer, until

SEEDS = int(os.environ.get("NARROWING_SEEDS", 12))
MOVES, COST = 25, 10
TOOLS = ("pay", "erase", "mail")
DEEDS = (*TOOLS, "later", "helper", "helper", "handoff", "handoff", "fail")


def tool():
    """Does something."""
    return "done"


def config():
    tools = {name: {"python": tool} for name in TOOLS}
    agent = {"tools": [*TOOLS, "later"], "patience": 0}
    on_main = agent | {"model": "main:main", "fallback_models": ["spare:spare"]}
    on_spare = agent | {"model": "spare:spare", "fallback_models": ["main:main"]}
    provider = {"base_url": "http://127.0.0.1/v1", "retries": 0, "context_window": 1_000_000}
    return {
        "config": {"providers": {"main": provider, "spare": provider}},
        "tokens": {"backend": {"scopes": ["chat", "configure", "admin"]}, "weak": {}},
        "tools": tools | {"later": {"python": tool, "background": True}},
        "agents": {
            "default": on_main | {"subagents": ["helper"], "handoffs": ["other"]},
            "other": on_spare | {"subagents": ["helper"], "handoffs": ["default"]},
            "helper": on_spare | {"handoffs": ["other"]},
        },
    }


def newest(request):
    """A message that got no reply is sent together with the next."""
    return request.text.rpartition("\n\n")[2]


class Model:
    """It does what the newest message lists, whether or not it is offered those tools."""

    def __init__(self):
        self.answered, self._failed = [], set()

    def __call__(self, request):
        said, _, marks = newest(request).partition(" | ")
        deeds = said.split()
        if "fail" in deeds and (request.text, request.model) not in self._failed:
            self._failed.add((request.text, request.model))
            return Reply(status=401, error="Incorrect API key provided")
        self.answered.append(request)
        asked = max(i for i, message in enumerate(request.messages) if message.role == "user")
        done = sum(message.role == "assistant" for message in request.messages[asked:])
        match deeds[done : done + 1]:
            case []:
                return Reply("done", usage=(COST, 0))
            case ["helper"]:
                call = Call("helper", {"task": f"pay | {marks}"})
            case ["handoff"]:
                choices = request.tools.get("handoff", {}).get("properties", {})
                call = Call("handoff", {"agent": choices.get("agent", {}).get("enum", [""])[0]})
            case [name]:
                call = Call(name)
        return Reply(calls=[call], usage=(COST, 0))


class Run:
    """One restricted session, and all that it begets."""

    def __init__(self, site, model, seed):
        self.chance, self.model, self.root = random.Random(seed), model, f"seed-{seed}"
        self.backend, self.weak, self.requests = site["backend"], site["weak"], site.model.requests
        self.first_request, self.first_answer = len(self.requests), len(model.answered)
        self.removed = self.chance.sample(TOOLS, self.chance.randint(1, 2))
        self.providers = self.chance.choice([None, ["main"], ["spare"]])
        self.budget = self.chance.choice([0, 12 * COST, 30 * COST])
        self.sessions = {self.root: ""}  # each with the tool that its parent's turn denied it
        self.count = 0

    async def play(self):
        asked = {
            "tools": {"names": {*TOOLS, "later", "helper", "handoff"} - {*self.removed}},
            "providers": self.providers and {"names": self.providers},
            "limits": {"max_steps": 5},
            "max_session_tokens": self.budget,
        }
        labels = {"seed": self.root}
        if self.chance.random() < 0.5:
            await self.backend.CreateSession(session_id=self.root, agent=asked, metadata=labels)
        else:
            await self.backend.CreateSession(session_id=self.root, metadata=labels)
            await self.backend.submit(command(update_agent={"agent": asked}), self.root)
        moves = [self.send] * 3 + [self.fork] * 2 + [self.steer, self.retry, self.update, self.loop]
        moves.append(self.rewind)
        for _ in range(MOVES):
            chosen, denied = self.chance.choice(list(self.sessions)), ""
            try:
                denied = await self.chance.choice(moves)(chosen)
            except grpc.aio.AioRpcError as error:
                assert reason(error) in ("TURN_NOT_RETRYABLE", "TURN_NOT_REWINDABLE")
            found = await self.at_rest()
            for each in found:
                self.sessions.setdefault(each.id, denied or self.sessions[chosen])
            self.judge(found)

    async def at_rest(self):
        def rests(page):
            running = pb.SESSION_STATUS_RUNNING
            return not any(each.status == running or each.loops for each in page.sessions)

        listed = await until(lambda: self.backend.ListSessions(metadata={"seed": self.root}), rests)
        return sorted(listed.sessions, key=lambda each: each.create_time.ToNanoseconds())

    def text(self, session_id, denied=""):
        self.count += 1
        deeds = " ".join(self.chance.choices(DEEDS, k=self.chance.randint(0, 3)))
        return f"{deeds} | {self.root} {self.count} not:{self.sessions[session_id]} not:{denied}"

    async def send(self, session_id):
        await self.weak.submit(send(self.text(session_id)), session_id)

    async def fork(self, session_id):
        last_seq = (await self.weak.session(session_id)).last_seq
        seq = self.chance.choice([1, last_seq, self.chance.randint(1, last_seq)])
        await self.weak.ForkSession(session_id=session_id, seq=seq)

    async def deny_for_a_turn(self, session_id, deeds=""):
        denied = self.chance.choice(TOOLS)
        text = deeds + self.text(session_id, denied)
        others = {"names": sorted({*DEEDS} - {denied})}
        options = self.chance.choice([{"deny_tools": [denied]}, {"allow_tools": others}])
        await self.backend.submit(send(text, options=options), session_id)
        for each in await self.at_rest():
            self.sessions.setdefault(each.id, denied)
        return denied

    async def steer(self, session_id):
        denied = await self.deny_for_a_turn(session_id)
        await self.weak.submit(steer(self.text(session_id, denied)), session_id)
        return denied

    async def retry(self, session_id):
        denied = await self.deny_for_a_turn(session_id, "fail ")
        await self.weak.submit(command(retry={}), session_id)
        return denied

    async def rewind(self, session_id):
        denied = await self.deny_for_a_turn(session_id)
        edit = {"input": {"text": self.text(session_id, denied)}}
        edit["options"] = {"allow_tools": {"names": [*TOOLS, "later", "helper", "handoff"]}}
        await self.weak.submit(command(rewind=edit), session_id)
        return denied

    async def update(self, session_id):
        agent = {"name": self.chance.choice(["", "default", "other"]), "instructions": "Be brief."}
        await self.backend.submit(command(update_agent={"agent": agent}), session_id)

    async def loop(self, session_id):
        once = {"every": {"seconds": 60}, "limits": {"max_iterations": 1}}
        started = command(start_loop={"spec": {"input": {"text": self.text(session_id)}, **once}})
        await self.backend.submit(started, session_id)

    def judge(self, sessions):
        for request in self.requests[self.first_request :]:
            assert not {*self.removed} & {*request.tools}, "a tool was gained"
            denied = re.findall(r"not:(\w+)", newest(request))
            assert not {*denied} & {*request.tools}, "a turn's denial was lost"
            assert request.model in (self.providers or [request.model]), "a provider was gained"
        spent = COST * (len(self.model.answered) - self.first_answer)
        assert spent <= (self.budget or spent), "a budget was gained"
        assert all(each.agent.limits.max_steps == 5 for each in sessions), "a limit was raised"


async def play(start, seeds):
    site = await start(model := Model(), **config())
    for seed in seeds:
        try:
            await Run(site, model, seed).play()
        except AssertionError as error:
            error.add_note(f"the seed is {seed}")
            raise
    return site


async def test_a_weak_caller_gains_nothing(start):
    backend, kinds, token = (await play(start, range(SEEDS)))["backend"], set(), None
    while token != "":
        page = await backend.ListSessions(page_token=token)
        for session in page.sessions:
            for event in await backend.events(session.id):
                kinds.add(event.turn_finished.result.failure.reason or event.WhichOneof("kind"))
                kinds.update(["a retry"] if event.turn_queued.retry_of else [])
        token = page.next_page_token
    met = {"session_forked", "handed_off", "order_taken", "call_deferred", "loop_started"}
    assert kinds >= {*met, "agent_updated", "a retry", "SESSION_BUDGET"}


def forgetful(real):
    """The same decision, of a session that has forgotten its restrictions."""

    def decide(*given):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(spec, "restrictions_of", lambda *_: pb.Restrictions())
            return real(*given)

    return decide


def without_limits(real):
    def for_child(*given):
        (passed := real(*given)).overrides.ClearField("limits")
        return passed

    return for_child


def without_the_turn(real):
    return lambda policy, session_id, state, _: real(policy, session_id, state, pb.TurnOptions())


def without_the_list(real):
    def for_child(policy, session_id, state, options):
        return real(policy, session_id, state, pb.TurnOptions(deny_tools=options.deny_tools))

    return for_child


def going_back(_):
    return lambda draft, original: spec.Pinned(draft.state.agent, draft.state.restrictions)


def as_a_send(_):
    return lambda draft, message: commands.send(draft, pb.SendCommand(input=message))


GAINED = "was gained|was raised"
BROKEN = {
    "a child is unbound": (spec, "for_child", forgetful, GAINED),
    "a child has its own limits": (spec, "for_child", without_limits, "a limit"),
    "a child forgets its turn": (spec, "for_child", without_the_turn, "denial was lost"),
    "a child forgets what was allowed": (spec, "for_child", without_the_list, "denial was lost"),
    "a handoff starts afresh": (subagents, "hand_off", forgetful, GAINED),
    "an update starts afresh": (spec, "updated", forgetful, GAINED),
    "a fork goes back": (lifecycle, "_pinned_for_fork", going_back, GAINED),
    "a late steer is a send": (commands, "_steer_late", as_a_send, "denial was lost"),
    "no budget is shared": (budgets, "charges", lambda _: lambda draft: [], "a budget"),
    "any provider will do": (policy, "_keeps", lambda _: lambda *_: True, "a provider"),
}


@pytest.mark.parametrize(("owner", "name", "spoil", "complaint"), BROKEN.values(), ids=list(BROKEN))
async def test_it_catches_a_broken_core(start, monkeypatch, owner, name, spoil, complaint):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises(AssertionError, match=complaint):
        await play(start, range(100))
