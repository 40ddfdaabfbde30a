"""Aegra serving the LangGraph agent, on a PostgreSQL of its own whose CPU time counts too."""

import json

HEALTH = "/live"
_threads = set()


async def prepare(server):
    rig, port = server.rig, str(server.start_postgres().port)
    rig.env |= {"POSTGRES_HOST": "127.0.0.1", "POSTGRES_PORT": port, "POSTGRES_DB": "postgres"}
    rig.env |= {"PGHOST": "127.0.0.1", "PGPORT": port, "PGUSER": "postgres"}
    rig.env |= {"LOG_LEVEL": "WARNING", "ENV_MODE": "PRODUCTION", "OTEL_TARGETS": ""}
    rig.env |= {"HOST": "127.0.0.1"}
    source = "import benchmarks.compare.peers.langgraph as peer\ngraph = peer.graph()\n"
    (rig.folder / "bench.py").write_text(source)
    (rig.folder / "aegra.json").write_text(json.dumps({"graphs": {"bench": "./bench.py:graph"}}))
    options = f"--host 127.0.0.1 --port {server.port} --log-level warning"
    server.command = [server.python, "-m", "uvicorn", "aegra_api.main:app", *options.split()]


async def turn(server, session, text):
    if session not in _threads:
        async with server.http.post("/threads", json={"thread_id": session}, raise_for_status=True):
            _threads.add(session)
    given = {"messages": [{"role": "user", "content": text}]}
    body = {"assistant_id": "bench", "input": given, "stream_mode": ["messages-tuple"]}
    async for name, event in server.events(f"/threads/{session}/runs/stream", json=body):
        if name == "error":
            raise RuntimeError(event)
        if name == "messages" and event[0]["type"] == "AIMessageChunk" and event[0]["content"]:
            yield event[0]["content"]
