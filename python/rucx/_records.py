"""The plain values that requests return."""

from typing import Literal, NamedTuple

from rucx.errors import Error


class Envelope(NamedTuple):
    """A tagged message, without its data."""

    tag: int
    """The tag that it was sent with."""
    nbytes: int
    """Its length in bytes."""


class Message(NamedTuple):
    """A tagged message, with its data."""

    tag: int
    data: bytes


class PeerEvent(NamedTuple):
    """A change in an engine's connections."""

    kind: Literal["caller_connected", "caller_disconnected", "connection_lost"]
    """A caller is a peer that connected to this engine; a lost connection is this engine's own."""
    peer: str
    """The peer's name."""
    engine_id: int | None
    """The caller's `Engine.id`, which tells a restarted engine from its predecessor."""
    error: Error | None
    """Why the connection ended, or None if it has not, or the caller disconnected."""
