"""What each contender does less or more than the others. The report prints it with the figures."""

from typing import NamedTuple


class Note(NamedTuple):
    in_short: str
    in_full: str


_SAVED_AT_THE_END = "A crash loses the turn under way."

NOTES = {
    "sojourn": Note(
        "a server that syncs each step and resumes",
        "A server, so gRPC counts. It syncs every message, reply, tool start and result to disk, "
        "and resumes a turn after a crash. It merges tokens into one write each 50 ms. Its "
        "probes for a model that cuts prompts count too.",
    ),
    "sojourn-postgres": Note(
        "on PostgreSQL", "The same on PostgreSQL, whose CPU counts and whose memory does not."
    ),
    "sojourn-forwarding": Note(
        "forwards every call",
        "Two nodes on PostgreSQL. One holds every session, and clients talk to the other. The CPU "
        "is that of all three, and the RSS is the holder's.",
    ),
    "restate": Note(
        "syncs and resumes; no streaming, no agent features",
        "A durable runtime in Rust, with the least agent loop in a Node handler. Both processes "
        "count. Less: it does not stream, checks no tool's arguments, counts no usage and has no "
        "agent features. More: it is a general runtime with a log that can be replicated. It syncs "
        "each step and resumes a turn. Its database grows in steps too large to measure.",
    ),
    "pi-durable": Note(
        "resumes; no network API, no sync",
        "A TypeScript library that resumes a turn. Less: it has no network API, its commits are "
        "not synced, and its replies are watched only in paced and first token, on a 100 ms beat. "
        "More: it saves a reply's partial text about once a second.",
    ),
    "openai-agents": Note(
        "sends each token; no network API, no resuming",
        "A library, so no network API counts. It saves messages to SQLite as a turn goes on, but "
        "does not resume a turn after a crash. It passes on every token.",
    ),
    "pydantic-ai": Note(
        "sends each token; no network API, no resuming",
        "A library with no store of its own, so each turn is saved as one SQLite row. "
        f"{_SAVED_AT_THE_END} It passes on every token.",
    ),
    "langgraph": Note(
        "sends each token, checkpoints; no network API",
        "A library. More: it saves a checkpoint of the whole state at each step, from which a "
        "caller can resume. Less: a step does not wait for that write. It passes on every token.",
    ),
    "agno": Note(
        "a server that sends each token; no resuming",
        f"An HTTP server that saves each finished turn to SQLite. {_SAVED_AT_THE_END} "
        "It sends every token.",
    ),
    "adk": Note(
        "a server that sends each token; no resuming",
        "An HTTP server that saves each event to SQLite, and is not set up to resume a turn. "
        "It sends every token.",
    ),
    "aegra": Note(
        "a server that sends each token and checkpoints",
        "An HTTP server for LangGraph's agent, on PostgreSQL, whose CPU counts and whose memory "
        "does not. It saves a checkpoint at each step, and sends every token.",
    ),
}
