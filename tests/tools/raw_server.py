"""An MCP server without the SDK, so that it starts at once and can send what the SDK would not.

Its list is the JSON in $TOOLS. A tool answers with its argument `answer`, or describes the call.
$PAGES maps each cursor, or "first", to its page, and any other cursor is refused.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

print("not JSON", os.environ.get("KEY"), flush=True)
if (needed := os.environ.get("NEEDS")) and not Path(needed).exists():
    sys.exit(f"cannot log in with \x1b[31m{os.environ.get('KEY')}")


def answer(method, params):
    if method == "initialize":
        info = {"name": "raw", "version": "1"}
        about = {"serverInfo": info, "instructions": os.environ.get("INSTRUCTIONS", "")}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, **about}
    if method == "tools/list" and "PAGES" in os.environ:
        return json.loads(os.environ["PAGES"]).get((params or {}).get("cursor", "first"))
    if method == "tools/list":
        tools = json.loads(os.environ.get("TOOLS", '[{"name": "t"}]'))
        return {"tools": tools} | (
            {"nextCursor": str(time.time_ns())} if "ENDLESS" in os.environ else {}
        )
    arguments = params["arguments"]
    time.sleep(arguments.get("block", 0))
    about = {"pid": os.getpid(), "cwd": str(Path.cwd()), "env": dict(os.environ), **params}
    return arguments.get("answer", {"content": [{"type": "text", "text": json.dumps(about)}]})


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"]}
        if request["method"] == "server/discover":
            reply["error"] = {"code": -32601, "message": "Method not found"}
        elif (result := answer(request["method"], request.get("params"))) is None:
            reply["error"] = {"code": -32602, "message": "Invalid cursor"}
        else:
            reply["result"] = result
        print(json.dumps(reply), flush=True)

if "STUBBORN" in os.environ:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(60)
