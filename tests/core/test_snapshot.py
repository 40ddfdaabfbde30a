"""A snapshot is read only by code that means the same by it."""

import dataclasses
import hashlib
import typing

from sojourn import v1 as pb
from sojourn_server.core import features, fold, snapshot  # noqa: F401
from sojourn_server.core.state import State

# A digest of the state's layout at each version. Add a line; never change a released one.
LAYOUTS = {
    1: "c55e3f8bf86e",
    5: "cc032d805e77",
    6: "6bee79de7b60",
    7: "5df79e0b9362",
    8: "81080e91e1f1",
    9: "7708cb9a4414",
    10: "9244d951af1e",
    11: "f9986a7f5485",
    12: "ed408cf778df",
    13: "3cdadef0b372",
    14: "8824939827f6",
    15: "bb065c97ab30",
    16: "c85a62ef2208",
    17: "fff09bc398f6",
    18: "f2a5e84bb4de",
    19: "88ce145fb65a",
}


def layout(kind):
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return {name: layout(hint) for name, hint in sorted(typing.get_type_hints(kind).items())}
    if parts := typing.get_args(kind):
        return [layout(part) for part in parts]
    return getattr(kind, "__name__", "None")


def test_a_new_layout_of_the_state_has_a_new_version():
    digest = hashlib.sha256(repr(layout(State)).encode()).hexdigest()[:12]
    assert LAYOUTS.get(snapshot.VERSION) == digest, (
        f"raise VERSION in core/snapshot.py, and add it to LAYOUTS here with the digest {digest}"
    )


def test_a_snapshot_of_another_version_is_ignored():
    data = snapshot.encode(State(last_seq=5))
    assert snapshot.decode(data).last_seq == 5
    assert snapshot.decode(bytes([snapshot.VERSION + 1]) + data[1:]) == State()


def test_absurd_usage_still_fits_a_snapshot():
    usage = pb.Usage(input_tokens=2**64 - 1, output_tokens=2**64 - 1)
    state = State()
    for seq, kind in enumerate(["turn_queued", "turn_started", "reply_started"], 1):
        fold.apply(state, pb.Event(seq=seq, turn=1, **{kind: {}}))
    fold.apply(state, pb.Event(seq=4, turn=1, assistant_message={"usage": usage}))
    assert snapshot.decode(snapshot.encode(state)) == state
