"""The state as bytes. A snapshot is only a shortcut: without one, the journal is folded whole."""

import contextlib
from typing import Any

import msgspec
from google.protobuf.message import DecodeError, Message

from sojourn_server.core.state import State
from sojourn_server.slices import pause

VERSION = 19
"""Raise it whenever the state's fields or the fold's meaning change. Others are ignored."""
_LARGE_BYTES = 16 * 1024


def _encode_message(message: Message) -> bytes:
    if len(data := message.SerializeToString(deterministic=True)) > _LARGE_BYTES:
        pause()
    return data


def _decode_message(kind: type[Message], data: Any) -> Message:
    return kind.FromString(data)


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode_message)
_decoder = msgspec.msgpack.Decoder(State, dec_hook=_decode_message)


def encode(state: State) -> bytes:
    return bytes([VERSION]) + _encoder.encode(state)


def decode(data: bytes | None) -> State:
    """The state to go on folding from. It is an empty one if the snapshot is of no use."""
    if data and data[0] == VERSION:
        with contextlib.suppress(msgspec.DecodeError, DecodeError):
            return _decoder.decode(memoryview(data)[1:])
    return State()
