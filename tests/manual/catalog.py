"""Says how each code block of the manual is tested.

A block that neither table names is run by `test_blocks.py`, or loaded if it is a config. A key is
a page, a language, and text that the block holds. Empty text stands for all such blocks.
"""

from tests.manual.pages import PAGES, blocks_of

# Output, listings and diagrams are no code. A walkthrough compares its `text` blocks all the same.
NOT_CODE = {"text", "mermaid"}

_MAKE = "Make targets and installs change the checkout. `.ci/run` installs Sojourn in the same way."
_POSTGRES = "It names the reader's PostgreSQL. `make test-postgres` runs these commands on its own."
_EXCERPT = "It is a part of the server's own code."

FRAGMENTS = {
    ("README.md", "sh", "make run"): _MAKE,
    ("docs/tutorial.md", "sh", "pip install"): _MAKE,
    ("docs/production.md", "ini", ""): "It needs systemd.",
    ("docs/chat.md", "js", ""): "It is a part of the reader's own web page.",
    ("docs/contributing.md", "protobuf", ""): _EXCERPT,
    ("docs/contributing.md", "py", ""): _EXCERPT,
    ("docs/deployment.md", "sh", "SOJOURN_STORE"): _POSTGRES,
    ("docs/deployment.md", "sh", "--listen"): _POSTGRES,
    ("docs/deployment.md", "sh", "tests.chaos"): "It takes minutes. `make test` has a short run.",
    ("docs/mcp.md", "sh", "install_mcp_servers"): "It is what `make check-mcp` runs.",
    ("docs/operations.md", "sh", "store copy"): _POSTGRES,
    ("docs/operations.md", "sh", "docker"): "It needs a container engine.",
    ("docs/operations.md", "sh", "make bench"): "It is a benchmark.",
    ("docs/providers.md", "sh", "AZURE"): "It names the reader's own Azure resource.",
    ("docs/providers.md", "sh", "llama-server"): "It needs llama.cpp, which `make live` runs.",
    ("docs/sdk.md", "py", "sojourn.example.com"): "It names the reader's own server.",
    ("docs/skills.md", "", "SKILL.md"): "It shows the layout of a folder.",
}

_SAMPLES = "manual/test_samples.py"
_WALKTHROUGHS = "manual/test_walkthroughs.py"
_PROMPT = "manual/test_changing_a_prompt.py"
_ACTING = "acting/test_manual.py"

# The file under tests/ that takes these blocks from their page and runs them.
TESTED_ELSEWHERE = {
    ("README.md", "python", "Client"): _SAMPLES,
    ("README.md", "python", "# shop.py"): _SAMPLES,
    ("docs/changing-a-prompt.md", "markdown", ""): _PROMPT,
    ("docs/changing-a-prompt.md", "python", ""): _PROMPT,
    ("docs/changing-a-prompt.md", "sh", ""): _PROMPT,
    ("docs/configuration.md", "python", ""): _SAMPLES,
    ("docs/context.md", "python", ""): _SAMPLES,
    ("docs/grpcurl.md", "python", ""): "polyglot/check_grpcurl.py",
    ("docs/grpcurl.md", "sh", ""): "polyglot/check_grpcurl.py",
    ("docs/http.md", "sh", ""): "web/test_port.py",
    ("docs/loops.md", "python", "# planners.py"): _ACTING,
    ("docs/many-users.md", "py", ""): "examples/test_users.py",
    ("docs/mcp.md", "python", "needs_review"): _SAMPLES,
    ("docs/models.md", "python", ""): _SAMPLES,
    ("docs/production.md", "sh", ""): _WALKTHROUGHS,
    ("docs/replay.md", "python", ""): "replay/test_differences.py",
    ("docs/rewinding.md", "python", ""): _SAMPLES,
    ("docs/sdk.md", "python", ""): "sdk/test_manual.py",
    ("docs/sessions.md", "python", ""): _SAMPLES,
    ("docs/skills.md", "markdown", "name: refunds"): _SAMPLES,
    ("docs/testing.md", "python", ""): _WALKTHROUGHS,
    ("docs/testing.md", "sh", ""): _WALKTHROUGHS,
    ("docs/tools.md", "python", "# guards.py"): _ACTING,
    ("docs/tools.md", "python", "# shop.py"): _ACTING,
    ("docs/tutorial.md", "python", ""): _WALKTHROUGHS,
    ("docs/tutorial.md", "sh", ""): _WALKTHROUGHS,
    ("docs/webhooks.md", "json", ""): "webhooks/test_events.py",
    ("docs/webhooks.md", "python", ""): "webhooks/test_events.py",
}

BLOCKS = [block for page in PAGES for block in blocks_of(page) if block.language not in NOT_CODE]


def names(key, block):
    page, language, holding = key
    return (page, language) == (block.page, block.language) and holding in block.code


def entry_for(block, table):
    return next((entry for key, entry in table.items() if names(key, block)), None)


def left_to_run():
    return [
        block
        for block in BLOCKS
        if block.language != "toml" and not entry_for(block, FRAGMENTS | TESTED_ELSEWHERE)
    ]
