"""A stand-in for a model, so that the example runs offline."""

import asyncio

from sojourn_server.testing import Call, Gate, Reply, Request

STORY = """A message set out one morning for a model far away. The road was long, and twice the
server fell asleep, but the journal remembered every step. So the message woke where it had lain
down, walked on, and arrived exactly once. Reload this page while I talk, and you will miss
nothing.""".replace("\n", " ")


class Pause(Gate):
    async def hold(self, request: Request) -> None:
        await asyncio.sleep(0.12)


def script(request: Request) -> Call | Reply | str:
    if request.results:
        return f"Thank you. I was told: {request.results[0].text}"
    said = request.messages[-1].text.lower()
    if "time" in said:
        return Call("local_time")
    if "order" in said:
        return Call("ask_user", {"question": "Shall I cancel order 7?", "choices": ["Yes", "No"]})
    if "story" in said:
        words = [piece for word in STORY.split() for piece in (f"{word} ", Pause())]
        return Reply(words, reasoning="They want a story, so I will take my time.")
    return 'Ask me for a story or for the time, or say "cancel my order".'
