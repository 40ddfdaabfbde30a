"""What the chat protocols make of requests that are not as they should be."""

import json

from sojourn_server.transports.http.chat import posts
from tests.web.chat import Page, text_of, user
from tests.web.support import JSON


async def test_half_a_character_does_not_end_the_conversation(start):
    page = Page((await start()).web())
    chunks = await page.post(user("\ud83d", "m0"), user("\U0001f600 \\ud83d \ud83d"))
    assert text_of(chunks) == "You said: \U0001f600 \\ud83d \ufffd"


def body(*messages, **fields):
    return json.dumps({"id": "s", "messages": messages} | fields)


def with_file(url):
    return body(user("Hi", "m1", {"type": "file", "mediaType": "image/png", "url": url}))


async def test_bad_requests_are_refused_with_their_cause(start):
    site = await start([])
    cases = {
        "{": "BAD_REQUEST",
        body(): "no messages",
        body(user("Hi"), id=""): "id is required",
        body(user("Hi", "")): "the message's id",
        body(user(" ")): "EMPTY_INPUT",
        body({"id": "x", "role": "system", "parts": []}): "must be the user's",
        body({"id": "sojourn-9", "role": "assistant", "parts": []}): "NOT_FOUND",
        body(user("Hi", "sojourn-9-user")): "TURN_NOT_FOUND",
        body(*[0] * posts.MAX_VALUES, user("Hi")): "TOO_LARGE",
        body("DEEP").replace('"DEEP"', "[" * 9000 + "]" * 9000): "BAD_REQUEST",
        with_file("https://example.com/a.png"): "must be a data: URL",
        with_file("data:image/png;base64,é!"): "base64",
        with_file("sojourn:none"): "BLOB_NOT_FOUND",
    }
    http = site.web().http
    for data, cause in cases.items():
        async with http.post("/ai-sdk/default", data=data, headers=JSON) as response:
            assert 400 <= response.status < 500, data[:100]
            assert cause in await response.text()
    assert await Page(site.web(), agent="nobody").refusal(user("Hi"), id="t") == "AGENT_NOT_FOUND"
    async with http.post("/ai-sdk/default/s/stop", data="a=b") as response:
        assert response.status == 415
    async with http.get("/ai-sdk/a/s/stream", headers={"Sec-Fetch-Site": "cross-site"}) as response:
        assert response.status == 403
