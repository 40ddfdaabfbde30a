"""LangGraph's create_agent with AsyncSqliteSaver at its default durability, in process."""

import uvloop

from benchmarks.compare.peers.host import DATABASE, INSTRUCTIONS, MODEL_URL, TOOLS, serve


def graph(checkpointer=None):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="fake", base_url=MODEL_URL)
    return create_agent(model, TOOLS, system_prompt=INSTRUCTIONS or None, checkpointer=checkpointer)


async def main():
    from langchain_core.messages import AIMessageChunk
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(DATABASE) as saver:
        await saver.setup()
        agent = graph(saver)

        async def turn(session, text, emit):
            given = {"messages": [{"role": "user", "content": text}]}
            config = {"configurable": {"thread_id": session}}
            async for chunk, _ in agent.astream(given, config, stream_mode="messages"):
                if isinstance(chunk, AIMessageChunk) and chunk.content:
                    emit(chunk.content)

        await serve(turn)


if __name__ == "__main__":
    uvloop.run(main())
