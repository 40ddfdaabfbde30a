"""The actors that send commands. They read the session's view, which may be out of date."""

import copy
import json

from sojourn import v1 as pb
from sojourn_server.core.units import timestamp
from tests.simulation.configs import CLIENT_TOOLS, NUMBER_SCHEMA, TOOLS, WORKFLOW, WORKFLOW_INPUT
from tests.simulation.models import POISON
from tests.simulation.providers import STEPS
from tests.simulation.runners import SIGNAL_KEYS

_TALKATIVE = ("cut calls", "relayed delegation", "workers", "questions", "background")


class Clients:
    def __init__(self, world):
        self._world, self._chance = world, world.chance
        self._sent = []
        self.view = pb.Session()
        self._weights = world.vary(
            {
                self.send: 8,
                self.steer: 4,
                self.cancel: 2,
                self.retry: 1,
                self.rewind: 3,
                self.repeat: 4,
                self.tend_context: 2,
                self.remark: 1,
                self.configure: 2,
                self.pause: 1,
                self.start_loop: 2,
                self.answer: 1,
                self.control_loop: 1,
                self.cancel_call: 0.2,
            }
        )

    def command(self, view):
        chance, self.view = self._chance, view
        if view.status == pb.SESSION_STATUS_PAUSED and chance.random() < 0.6:
            make = self.resume
        elif view.workflow_status == pb.TURN_STATUS_FAILED and chance.random() < 0.7:
            make = self.retry_workflow
        elif view.status == pb.SESSION_STATUS_ERROR and chance.random() < 0.3:
            make = self.retry
        elif any(wait.HasField("outage") for wait in view.waits) and chance.random() < 0.8:
            make = self._world.pick(self._weights | {self.retry: 12})
        elif view.background_calls and chance.random() < 0.5:
            make = self._world.pick(self._weights | {self.cancel_call: 4, self.cancel: 4})
        elif any(not wait.HasField("worker") for wait in view.waits) and chance.random() < 0.65:
            make = self.answer
        elif view.workflow_status == pb.TURN_STATUS_ACTIVE and chance.random() < 0.8:
            make = self.direct_participant
        elif "workflows" in self._world.kind and not view.loops and self._maybe(0.3):
            make = self.start_loop
        elif self._world.kind in _TALKATIVE and not view.active_turn and self._maybe(0.9):
            make = self.send
        elif view.child_session_ids and chance.random() < 0.2:
            make = self._world.pick({self.cancel: 4, self.rewind: 1})
        elif "handoff" in view.agent.tools.names and not view.active_turn and self._maybe(0.6):
            make = self.send
        elif self._world.kind == "failing loops" and chance.random() < 0.9:
            make = self.control_loop if view.loops else self.start_loop
        elif view.loops and chance.random() < 0.4:
            make = self.control_loop
        else:
            make = self._world.pick(self._weights)
        return self._named(make())

    def answer_or_cancel(self, view):
        self.view = copy.deepcopy(view)
        for wait in [wait for wait in self.view.waits if "/" not in wait.id]:
            self.view.waits.remove(wait)
        make = self._world.pick({self.answer: 10, self._repeat_last: 5, self.cancel: 1})
        return self._named(make())

    def _repeat_last(self):
        return copy.deepcopy(self._sent[-1]) if self._sent else self.answer()

    def _named(self, command):
        if not command.id and self._maybe(0.85):
            command.id = self._world.word()
            self._sent.append(command)
        return command

    def _maybe(self, rate, value=True):
        return value if self._chance.random() < rate else None

    def _input(self):
        extra = self._chance.choice([""] * 15 + ["word " * 100] * 4 + [POISON])
        message = pb.Input(text=self._world.word() + extra)
        if self._maybe(0.05):
            message.attachments.add(media_type="text/plain", data=b"file")
        return pb.Input() if self._maybe(0.02) else message

    def _options(self):
        stops = {"before_model": self._maybe(0.5), "before_tool": self._maybe(0.7)}
        return pb.TurnOptions(
            profile=self._maybe(0.1, {"model": "spare:model"}),
            deny_tools=self._maybe(0.1, TOOLS[:1]),
            allow_tools=self._maybe(0.05, {"names": TOOLS[:2]}),
            output_schema_json=self._maybe(0.15, NUMBER_SCHEMA),
            checkpoints=self._maybe(0.1, stops),
        )

    def client_tools(self):
        return [
            pb.ClientTool(
                name=name,
                needs_review=self._maybe(0.3),
                timeout={"seconds": 30},
                for_user=self._maybe(0.5),
            )
            for name in CLIENT_TOOLS
            if self._maybe(0.7)
        ]

    def _turn(self):
        return self._maybe(0.3, max(0, self.view.active_turn + self._chance.randint(-1, 2)))

    def send(self):
        idle = self._maybe(0.1)
        send = pb.SendCommand(input=self._input(), options=self._options(), only_if_idle=idle)
        return pb.Command(send=send)

    def steer(self):
        after_step = self._maybe(0.3)
        steer = pb.SteerCommand(input=self._input(), turn=self._turn(), after_step=after_step)
        return pb.Command(steer=steer)

    def cancel(self):
        return pb.Command(cancel={"turn": self._turn(), "clear_queue": self._maybe(0.3)})

    def cancel_call(self):
        call = self._chance.choice(self.view.background_calls or [pb.ToolCall(id="gone")])
        return pb.Command(cancel_call={"call_id": call.id})

    def retry(self):
        return pb.Command(retry={"turn": self._turn()})

    def rewind(self):
        rewind = pb.RewindCommand(turn=self._turn() or self._maybe(0.3, self._chance.randint(1, 6)))
        if self._maybe(0.4):
            rewind.input.CopyFrom(self._input())
        elif self._maybe(0.6):
            rewind.regenerate = True
        if self._maybe(0.2):
            rewind.options.CopyFrom(self._options())
        return pb.Command(rewind=rewind)

    def repeat(self):
        """Sends a command again, or something else under its id."""
        if not self._sent:
            return self.send()
        earlier = self._chance.choice(self._sent[-8:])
        command = self.send() if self._maybe(0.2) else copy.deepcopy(earlier)
        command.id = earlier.id
        return command

    def tend_context(self):
        reset, anchor = {"summarize": self._maybe(0.5)}, {"label": "here"}
        kinds = [{"reset": reset}, {"compact": {}}, {"anchor": anchor}]
        return pb.Command(**self._chance.choice(kinds))

    def remark(self):
        chance, keys = self._chance, ["title", "pinned", "folder"]
        if self._maybe(0.1):
            return pb.Command(set_owner={"owner": chance.choice(["ann", "bob"])})
        if self._maybe(0.5):
            values = {key: self._world.word() for key in keys if self._maybe(0.4)}
            return pb.Command(annotate={"values": values, "remove": chance.sample(keys, 1)})
        rating, comment = chance.choice(pb.Rating.values()), self._maybe(0.3, "why")
        given = {"turn": chance.randint(0, 3), "rating": rating, "comment": comment}
        return pb.Command(feedback=given)

    def configure(self):
        if self._maybe(0.5):
            return pb.Command(set_client_tools={"tools": self.client_tools()})
        agent = pb.AgentSpec(
            name=self._chance.choice(["", "default", "other", "nobody"]),
            profile=self._maybe(0.3, {"model": "spare:model"}),
            limits=self._maybe(0.2, {"max_steps": 2}),
            client_tools=self.client_tools(),
            instructions=self._maybe(0.3, "Speak French."),
            tools=self._maybe(0.1, {"names": TOOLS[:2]}),
            pin=self._maybe(0.4, self._chance.random() < 0.5),
        )
        reset, keep = self._maybe(0.2, ["model", "instructions"]), self._maybe(0.3)
        return pb.Command(update_agent={"agent": agent, "reset": reset, "keep_overrides": keep})

    def pause(self):
        return pb.Command(pause={})

    def resume(self):
        return pb.Command(resume={})

    def answer(self):
        chance = self._chance
        wait = chance.choice(self.view.waits or [pb.Wait(id="gone")])
        fitting = {
            "secret": ["give_secrets"],
            "review": ["review"],
            "client_tool": ["tool_result" if wait.client_tool.claimed else "claim_tool"],
            "reconcile": ["tool_result", "retry_tool"],
            "question": ["answer"],
        }.get(wait.WhichOneof("kind"), [])
        any_kind = ["review", "claim_tool", "tool_result", "retry_tool", "answer"]
        kind = chance.choice(fitting * 25 + any_kind)
        if kind == "claim_tool" and "/" in wait.id and self._maybe(0.3):
            kind = "tool_result"  # Only the descendant can refuse it, and a claim would let it in.
        fields = {"wait_id": wait.id}
        if wait.client_tool.claimed and self._maybe(0.1):
            # Another client knows the claim's id, and must still be refused.
            claims = [sent for sent in self._sent if sent.claim_tool.wait_id == wait.id]
            kind, fields["release_of"] = "claim_tool", claims[0].id if claims else "unknown"
        if kind == "answer":
            said = json.dumps({"n": 1, "note": self._world.word()})
            fields |= chance.choice([{"text": said}, {"decline": True}] * 3 + [{"text": "no"}, {}])
        if kind == "review":
            fields["decision"] = self._maybe(0.75, pb.DECISION_APPROVE) or pb.DECISION_DENY
            fields["arguments_json"] = self._maybe(0.2, chance.choice(['{"n": 7}', "[]"]))
            fields["comment"] = self._maybe(0.2, "a comment")
            if wait.review.check:
                fields["answer_json"] = self._maybe(0.6, chance.choice(['"edited"', '{"n": 1}']))
        return pb.Command(**{kind: fields})

    def direct_participant(self):
        step = self._chance.choice((*STEPS[:2], *STEPS, "a.0", "b.1"))
        if self._maybe(0.05):
            return self.retry_workflow()
        if self._maybe(0.25):
            return pb.Command(replace_participant={"step": step})
        return pb.Command(steer_participant={"step": step, "text": self._world.word()})

    def retry_workflow(self):
        return pb.Command(retry_workflow={})

    def start_loop(self):
        chance = self._chance
        policies = [
            {"every": {"seconds": chance.choice([1, 60])}},
            {"cron": {"expression": "* * * * *", "time_zone": "Europe/Berlin"}},
            {"model_planner": {}},
            {"planner": "planner"},
            {"on_signal": SIGNAL_KEYS[1]},
        ]
        limits = [
            *[{"unlimited": True}] * 3,
            {"max_iterations": 2},
            {"max_tokens": 100},
            {"max_active_time": {"seconds": 5}},
            {"end_time": timestamp(self._world.now_ms + 100_000)},
            {},
        ]
        spec = pb.LoopSpec(
            input={"text": "again"},
            options=self._options(),
            limits=chance.choice(limits),
            signal_key=self._maybe(0.5, SIGNAL_KEYS[0]),
            agent_can_stop=self._maybe(0.5),
            **chance.choice(policies),
        )
        if "workflows" in self._world.kind and chance.random() < 0.7:
            spec.workflow, spec.input.text, spec.agent_can_stop = WORKFLOW, WORKFLOW_INPUT, False
            spec.ClearField("options")
        else:
            spec.fresh_context = chance.random() < 0.25
        return pb.Command(start_loop={"spec": spec})

    def control_loop(self):
        chance = self._chance
        loop = chance.choice(self.view.loops or [pb.Loop(number=1)])
        fitting = {pb.LOOP_STATUS_PAUSED: ["resume"], pb.LOOP_STATUS_INTERRUPTED: ["retry"]}
        verbs = ["signal"] * 5 + ["run"] * 3 + ["pause", "resume", "stop", "retry"]
        verb = chance.choice(verbs + fitting.get(loop.status, []) * 12)
        if verb == "signal":
            key, payload = chance.choice(SIGNAL_KEYS), f'"{self._world.word()}"'
            if loop.spec.workflow and chance.random() < 0.8:
                payload = '{"key": "another"}'
            only = self._maybe(0.3, loop.number)
            return pb.Command(signal={"key": key, "payload_json": payload, "loop": only})
        revision = self._maybe(0.4, loop.revision + chance.choice([0, 0, 1]))
        target = {"loop": loop.number, "revision": revision}
        return pb.Command(**{f"{verb}_loop": target})
