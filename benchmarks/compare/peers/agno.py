"""Agno's AgentOS with SqliteDb, streaming runs over HTTP."""

import os

from benchmarks.compare.peers.host import DATABASE, INSTRUCTIONS, MODEL_URL, TOOLS

HEALTH = "/health"


def main():
    import uvicorn
    from agno.agent import Agent
    from agno.db.sqlite import SqliteDb
    from agno.models.openai import OpenAIChat
    from agno.os import AgentOS

    agent = Agent(
        id="bench",
        model=OpenAIChat(id="fake", base_url=MODEL_URL),
        db=SqliteDb(db_file=DATABASE),
        instructions=INSTRUCTIONS or None,
        tools=TOOLS,
        add_history_to_context=True,
        num_history_runs=10_000,  # the whole history, as for the others; the default is 3
        checkpoint="runs",
        telemetry=False,
    )
    app = AgentOS(agents=[agent], telemetry=False, tracing=False).get_app()
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PEER_PORT"]), log_level="warning")


async def turn(server, session, text):
    form = {"session_id": session, "stream": "true", "message": text}
    async for name, event in server.events("/agents/bench/runs", data=form):
        if name == "RunError":
            raise RuntimeError(event.get("content"))
        if name == "RunContent" and event.get("content"):
            yield event["content"]


if __name__ == "__main__":
    main()
