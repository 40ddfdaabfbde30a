"""Pydantic AI, in process. It has no store, so each run's messages are one row."""

import sqlite3

import uvloop

from benchmarks.compare.peers.host import DATABASE, INSTRUCTIONS, MODEL_URL, TOOLS, serve


async def main():
    from pydantic_ai import Agent, ModelMessagesTypeAdapter
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("fake", provider=OpenAIProvider(base_url=MODEL_URL))
    agent = Agent(model, instructions=INSTRUCTIONS or None, tools=TOOLS)
    database = sqlite3.connect(DATABASE, isolation_level=None)
    database.executescript("""
        pragma journal_mode = wal;
        create table runs (id integer primary key, session text, messages blob);
        create index by_session on runs (session, id);
    """)

    async def turn(session, text, emit):
        rows = database.execute(
            "select messages from runs where session = ? order by id", [session]
        )
        history = [each for (row,) in rows for each in ModelMessagesTypeAdapter.validate_json(row)]
        # `run_stream` would end the turn at the first reply with text, even one with a call.
        async with agent.iter(text, message_history=history) as run:
            async for node in run:
                if Agent.is_model_request_node(node):
                    async with node.stream(run.ctx) as reply:
                        async for part in reply.stream_text(delta=True, debounce_by=None):
                            if part:
                                emit(part)
        row = [session, run.result.new_messages_json()]
        database.execute("insert into runs (session, messages) values (?, ?)", row)

    await serve(turn)


if __name__ == "__main__":
    uvloop.run(main())
