#!/bin/sh
# Installs Sojourn as a user would, from a wheel and from a git URL, and runs one turn with each.
# No constraints apply, so this also tries the newest dependencies that pyproject.toml allows.
set -eu

checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

install_and_run() {
    "$1/bin/pip" install "$2"
    reply="$(cd "$1" && bin/sojourn run "hi")"
    echo "From the $1: $reply"
    echo "$reply" | grep -qw hi
    # An editable install would find the inspector's files even if the package lacked them.
    diff -r "$checkout/server/sojourn_server/web" "$1"/lib/*/site-packages/sojourn_server/web
}

"${PYTHON:-python3}" -m venv wheel repository
wheel/bin/pip wheel --no-deps --wheel-dir dist "$checkout"
install_and_run wheel dist/sojourn-*.whl
install_and_run repository "git+file://$checkout"

"${PYTHON:-python3}" -m venv sdk
sdk/bin/pip install "$checkout/client"
sdk/bin/python -c 'import sojourn; sojourn.Client().close()'
if sdk/bin/pip show httpx >/dev/null 2>&1; then
    echo "The SDK alone must not install the server's dependencies." >&2
    exit 1
fi
