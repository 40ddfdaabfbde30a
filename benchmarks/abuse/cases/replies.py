"""What a model, a tool or an MCP server can send."""

import sys

from benchmarks.abuse.caller import Caller, calls, outcome, outcomes, tool_outcomes
from benchmarks.abuse.case import case
from benchmarks.script import Script

MCP = f"""
[mcp.docs]
command = ["{sys.executable}", "-m", "benchmarks.abuse.mcp_server"]
env_from = {{ PYTHONPATH = "PYTHONPATH" }}
review = "never"
[agents.linked]
model = "bench:fake"
tools = ["docs"]
"""


async def _calling(abuser: Caller, script: Script, agent: str = "tools") -> str:
    return await tool_outcomes(abuser, abuser.turn(script, "s", agent), "s")


@case()
async def nested_arguments(abuser: Caller) -> str:
    """Arguments of 500 bytes, nested 16 deep in a union"""
    where: object = {"field": "a"}
    for _ in range(16):
        where = {"terms": [where], "kind": "neither"}
    return await _calling(abuser, calls("find", where=where))


@case()
async def large_result(abuser: Caller) -> str:
    """A tool result of 30 MB"""
    return await _calling(abuser, calls("read", words=6_000_000))


@case()
async def many_large_results(abuser: Caller) -> str:
    """32 tool results of 30 MB at once"""
    return await _calling(abuser, calls("read", 32, words=6_000_000))


@case()
async def many_rows(abuser: Caller) -> str:
    """A tool result of a million rows"""
    return await _calling(abuser, calls("rows", count=1_000_000))


@case(MCP)
async def large_mcp_result(abuser: Caller) -> str:
    """An MCP result of 30 MB"""
    return await _calling(abuser, calls("docs_read", words=6_000_000), "linked")


@case()
async def endless_progress(abuser: Caller) -> str:
    """A tool that reports progress 300,000 times"""
    return await _calling(abuser, calls("chatter", steps=300_000))


@case()
async def many_calls(abuser: Caller) -> str:
    """A reply with 20,000 calls"""
    return await _calling(abuser, calls("add", 20_000, a=1, b=2), "default")


@case()
async def large_reply(abuser: Caller) -> str:
    """A reply of 30 MB in one piece"""
    return await outcome(abuser.turn([{"text": "word ", "times": 6_000_000}]))


@case()
async def long_reply(abuser: Caller) -> str:
    """A reply of 500,000 pieces"""
    return await outcome(abuser.turn([{"tokens": 500_000}]))


@case(agent="tools", script=calls("fetch", hang=False))
async def hung_tool(abuser: Caller) -> str:
    """1,100 calls that hang, of a tool that the bystander uses"""
    return await outcomes(
        abuser.turn(calls("fetch", 50, hang=True), agent="tools") for _ in range(22)
    )
