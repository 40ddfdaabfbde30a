"""The OpenAI Agents SDK with SQLiteSession, in process."""

import uvloop

from benchmarks.compare.peers.host import DATABASE, INSTRUCTIONS, MODEL_URL, TOOLS, serve


async def main():
    from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel("fake", AsyncOpenAI(base_url=MODEL_URL))
    tools = [function_tool(each) for each in TOOLS]
    agent = Agent(name="bench", model=model, instructions=INSTRUCTIONS or None, tools=tools)
    sessions = {}

    async def turn(session, text, emit):
        if session not in sessions:
            sessions[session] = SQLiteSession(session, DATABASE)
        result = Runner.run_streamed(agent, text, session=sessions[session], max_turns=100)
        async for event in result.stream_events():
            raw = event.type == "raw_response_event"
            if raw and event.data.type == "response.output_text.delta" and event.data.delta:
                emit(event.data.delta)

    await serve(turn)


if __name__ == "__main__":
    uvloop.run(main())
