"""An MCP server with one tool, which files in its folder make slow.

It says nothing while `slow` exists. It notes each call in `ledger`, and answers none while `hang`
exists.
"""

import json
import sys
import time
from pathlib import Path

INFO = {"name": "bank", "version": "1"}
RESULTS = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": INFO},
    "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "Paid."}]},
}

deadline = time.monotonic() + 60
while Path("slow").exists() and time.monotonic() < deadline:
    time.sleep(0.01)
for request in map(json.loads, sys.stdin):
    if request["method"] == "tools/call":
        hangs = Path("hang").exists()
        with Path("ledger").open("a") as ledger:
            print(request["params"]["_meta"]["sojourn/idempotencyKey"], file=ledger)
        if hangs:
            continue
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"], "result": RESULTS[request["method"]]}
        print(json.dumps(reply), flush=True)
