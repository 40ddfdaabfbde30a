"""Pydantic AI's run_stream, in process. It has no store, so each run's messages are one row."""

import sqlite3

import uvloop

from benchmarks.compare.peers.host import DATABASE, MODEL_URL, serve
from benchmarks.tool import add


async def main():
    from pydantic_ai import Agent, ModelMessagesTypeAdapter
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel("fake", provider=OpenAIProvider(base_url=MODEL_URL)), tools=[add])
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
        async with agent.run_stream(text, message_history=history) as result:
            async for part in result.stream_text(delta=True, debounce_by=None):
                if part:
                    emit(part)
        row = [session, result.new_messages_json()]
        database.execute("insert into runs (session, messages) values (?, ?)", row)

    await serve(turn)


if __name__ == "__main__":
    uvloop.run(main())
