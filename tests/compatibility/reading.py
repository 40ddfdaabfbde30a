"""What a client can read of a store, as JSON. Fields go by name, so a renumbered one shows."""

import hashlib

from google.protobuf.json_format import MessageToDict

# One depends on the moment, and the other is an estimate that may improve.
UNSTABLE = {"hibernated", "context_tokens"}


def plain(message):
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def blob_ids(value):
    """Every blob that this JSON names."""
    if isinstance(value, list):
        for item in value:
            yield from blob_ids(item)
    elif isinstance(value, dict):
        yield from filter(None, (value.get("blob_id"), value.get("whole_blob_id")))
        yield from blob_ids(list(value.values()))


async def joined(call):
    return b"".join([response.data async for response in call])


async def read_session(client, session_id):
    session = plain(await client.session(session_id))
    events = [plain(event) for event in await client.events(session_id)]
    read = {
        "session": {key: value for key, value in session.items() if key not in UNSTABLE},
        "events": events,
        "blobs": {},
    }
    for kind in ("Turns", "Loops", "Anchors"):
        page = await getattr(client, f"List{kind}")(session_id=session_id)
        read[kind.lower()] = plain(page)[kind.lower()]
    for blob_id in blob_ids(events):
        data = await joined(client.ReadBlob(session_id=session_id, blob_id=blob_id))
        read["blobs"][blob_id] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    if session["workflow"]:
        read["workflow"] = plain((await client.GetWorkflow(session_id=session_id)).workflow)
    return read


async def read_store(client):
    sessions = (await client.ListSessions()).sessions
    return {
        "listing": [session.id for session in sessions],
        "sessions": {session.id: await read_session(client, session.id) for session in sessions},
        "memories": plain(await client.ListMemories())["memories"],
    }


def within(value, recorded):
    """`value` without the fields that the schema has gained since `recorded` was written."""
    if isinstance(value, dict) and isinstance(recorded, dict):
        return {key: within(value[key], recorded[key]) for key in value if key in recorded}
    if isinstance(value, list) and isinstance(recorded, list) and len(value) == len(recorded):
        return [within(*pair) for pair in zip(value, recorded, strict=True)]
    return value
