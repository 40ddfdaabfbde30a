#!/bin/sh
# Installs the two public MCP servers that tests/tools/third_party runs against, under .cache/.
# Needs Python 3, Node.js and npm.
set -eu

root="$(cd "$(dirname "$0")/.." && pwd)"
target="$root/.cache/mcp-servers"
mkdir -p "$target"

# Its own environment, because it pins its own version of the MCP SDK.
"${PYTHON:-python3}" -m venv "$target/git"
"$target/git/bin/pip" install --quiet --disable-pip-version-check \
    --constraint "$root/tests/tools/third_party/constraints.txt" mcp-server-git

npm install --prefix "$target/everything" --no-audit --no-fund --no-package-lock --ignore-scripts \
    --loglevel=error @modelcontextprotocol/server-everything@2026.8.31
