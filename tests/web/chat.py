"""A page that speaks the chat protocols by hand."""

import contextlib
import json
import uuid

from sojourn_server.testing import Call

SHOP = '''
import asyncio
from sojourn import Context

def refund(order: int) -> str:
    """Pays an order back."""
    return f"Refunded {order}."

async def scan(context: Context) -> str:
    """Reads until it is stopped."""
    while True:
        context.progress("Page 3", done=3, total=10)
        await asyncio.sleep(0.05)
'''
AGENT = {"tools": ["refund", "ask_user"]}
TOOLS = {"refund": {"python": "chat_shop:refund", "review": "always"}}
REFUND = Call("refund", {"order": 7})
ASK = Call("ask_user", {"question": "Sure?", "choices": ["Yes", "No"]})
LOCATE = {"name": "locate", "description": "Finds the user.", "parameters": {"type": "object"}}


def user(text, message_id="m1", *more):
    return {"id": message_id, "role": "user", "parts": [{"type": "text", "text": text}, *more]}


def of_type(chunks, kind):
    return [chunk for chunk in chunks if chunk["type"] == kind]


def text_of(chunks):
    kinds = "text-delta", "TEXT_MESSAGE_CONTENT"
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] in kinds)


class Events:
    def __init__(self, response):
        self.response, self.seen = response, []

    async def until(self, condition=lambda _: False):
        """All events so far, once they meet the condition or the stream has ended."""
        while not condition(self.seen) and (line := await self.response.content.readline()):
            if line.startswith(b"data: {"):
                self.seen.append(json.loads(line[6:]))
        return self.seen

    async def until_waiting_for(self, cause):
        wanted = {"type": "message-metadata", "messageMetadata": {"waitingFor": cause}}
        assert wanted in await self.until(lambda seen: wanted in seen)


class Page:
    def __init__(self, web, protocol="ai-sdk", agent="default"):
        self.http, self.api = web.http, f"/{protocol}/{agent}"

    @contextlib.asynccontextmanager
    async def open(self, *messages, **body):
        """With no messages, it resumes."""
        ids = {"threadId": "s", "runId": str(uuid.uuid4())} if "ag-ui" in self.api else {"id": "s"}
        if messages:
            request = self.http.post(self.api, json=ids | {"messages": messages} | body)
        else:
            request = self.http.get(f"{self.api}/s/stream")
        async with request as response:
            yield Events(response)

    async def post(self, *messages, **body):
        async with self.open(*messages, **body) as events:
            assert events.response.status == 200, await events.response.text()
            return await events.until()

    async def refusal(self, *messages, **body):
        async with self.open(*messages, **body) as events:
            return events.response.headers.get("Sojourn-Reason")

    async def history(self, **query):
        async with self.http.get(f"{self.api}/s/messages", params=query) as response:
            return (await response.json())["messages"]

    async def texts(self, **query):
        return [
            [part["text"] for part in message["parts"] if part["type"] == "text"]
            for message in await self.history(**query)
        ]

    async def act(self, action, **body):
        async with self.http.post(f"{self.api}/s/{action}", json=body) as response:
            return response.headers.get("Sojourn-Reason", response.status)

    async def answered(self, **change):
        """The history, with its last part changed as the AI SDK would change it."""
        messages = await self.history()
        messages[-1]["parts"][-1] |= change
        return messages


@contextlib.asynccontextmanager
async def queued_behind(page, gate):
    """Queues "B" while the reply to "A" stands at the gate, opens that, and gives B's stream."""
    async with page.open(user("A")) as first:
        await first.until(text_of)
        async with page.open(user("B", "m2")) as second:
            await second.until_waiting_for("earlier-turn")
            gate.open()
            yield second
