"""Aegra serving the LangGraph agent, on a PostgreSQL of its own whose CPU time counts too."""

import json
import os
import shutil
import signal
import subprocess

from benchmarks.rig import PATIENCE, free_port

HEALTH = "/live"
_threads = set()


def _postgres(program):
    return f"{subprocess.check_output(['pg_config', '--bindir'], text=True).strip()}/{program}"


async def _start_postgres(rig):
    data, port = rig.folder / "postgres", str(free_port())
    data.mkdir()
    owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root.
    if owner:
        rig.folder.chmod(0o711)
        shutil.chown(data, **owner)
    initdb = [_postgres("initdb"), "-D", data, "-U", "postgres", "-A", "trust", "-E", "UTF8"]
    subprocess.run([*initdb, "--no-sync"], check=True, capture_output=True, cwd=data, **owner)
    command = [_postgres("postgres"), "-D", data, "-h", "127.0.0.1", "-p", port, "-k", ""]
    process = await rig.spawn(command, stop=signal.SIGINT, **owner)
    rig.env |= {"POSTGRES_HOST": "127.0.0.1", "POSTGRES_PORT": port, "POSTGRES_DB": "postgres"}
    rig.env |= {"PGHOST": "127.0.0.1", "PGPORT": port, "PGUSER": "postgres"}
    wait = f"until {_postgres('pg_isready')} -q; do sleep 0.02; done"
    subprocess.run(wait, shell=True, env=rig.env, check=True, timeout=PATIENCE)
    return process


async def prepare(server):
    rig = server.rig
    server.pids.append((await _start_postgres(rig)).pid)
    rig.env |= {"LOG_LEVEL": "WARNING", "ENV_MODE": "PRODUCTION", "OTEL_TARGETS": ""}
    rig.env |= {"HOST": "127.0.0.1"}
    source = "import benchmarks.compare.peers.langgraph as peer\ngraph = peer.graph()\n"
    (rig.folder / "bench.py").write_text(source)
    (rig.folder / "aegra.json").write_text(json.dumps({"graphs": {"bench": "./bench.py:graph"}}))
    options = f"--host 127.0.0.1 --port {server.port} --log-level warning"
    server.command = [server.python, "-m", "uvicorn", "aegra_api.main:app", *options.split()]


def database_bytes(server):
    query = "select sum(pg_total_relation_size(relid)) from pg_stat_user_tables"
    command = [_postgres("psql"), "-qtAc", "checkpoint", "-c", query]
    return subprocess.check_output(command, env=server.rig.env)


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
