"""Google ADK's `adk api_server`, with its SQLite session service and its own OpenAI model."""

from benchmarks.compare.peers.host import DATABASE, INSTRUCTIONS, MODEL_URL, TOOLS

HEALTH = "/health"


def app():
    from google.adk.agents import Agent
    from google.adk.apps import App
    from google.adk.integrations.openai import OpenAILlm

    model = OpenAILlm(model="fake", base_url=MODEL_URL)
    agent = Agent(name="bench", model=model, instruction=INSTRUCTIONS, tools=TOOLS)
    return App(name="bench", root_agent=agent)


async def prepare(server):
    package = server.rig.folder / "apps/bench"
    package.mkdir(parents=True)
    (package / "agent.py").write_text(f"import {__name__} as peer\napp = peer.app()\n")
    options = f"""
        --host 127.0.0.1 --port {server.port} --no-reload --log_level warning --auto_create_session
        --session_service_uri sqlite:///{DATABASE} --artifact_service_uri memory://
    """
    server.command = [server.python.with_name("adk"), "api_server", *options.split(), "apps"]


async def turn(server, session, text):
    body = {"appName": "bench", "userId": "user", "sessionId": session, "streaming": True}
    body["newMessage"] = {"role": "user", "parts": [{"text": text}]}
    async for _, event in server.events("/run_sse", json=body):
        if error := event.get("error") or event.get("errorMessage"):
            raise RuntimeError(error)
        if event.get("partial"):
            for part in event.get("content", {}).get("parts", []):
                if part.get("text"):
                    yield part["text"]
