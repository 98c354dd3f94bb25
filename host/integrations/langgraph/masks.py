"""Putting back the secrets that a thread held, which a pass reads only as masks."""

from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from affidavit.contracts.calls import ToolError
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.masks import holds_mask
from affidavit.contracts.values.codec import AnyLoaded, Forms, encode
from affidavit.contracts.values.jsontext import dumps_any_size
from affidavit.integrations.langgraph import values
from affidavit.integrations.langgraph.threads import Point


def count(value: Any) -> int:
    """How many of the items in it, at any depth of lists and dicts, hold a mask."""
    if isinstance(value, dict):
        return count(list(value.items()))
    if isinstance(value, list | tuple):
        return sum(map(count, value))
    return holds_mask(form(value))


def lifted(checkpoint: Any, seen: Point, real: CheckpointTuple) -> Any:
    """`checkpoint` comes after `real`, which the pass read as `seen`."""
    state = dict(checkpoint["channel_values"])
    for channel, value in state.items():
        was_seen = _held(channel, seen.checkpoint, seen.writes)
        was = _held(channel, real.checkpoint, real.pending_writes or ())
        if count(was_seen) > count(was):
            state[channel] = _restored(value, was_seen[0], was[0])
            if count(state[channel]) > count(was):
                raise ToolError(
                    f"The thread's {channel!r} holds a secret, which the graph got as a mask and "
                    "has changed. Nothing was saved, since the mask would replace the secret. "
                    "Keep it in a channel of its own, or out of the graph's state."
                )
    return {**checkpoint, "channel_values": state}


def _held(channel: str, checkpoint: Any, writes: Any) -> list[Any]:
    written = (value for _, name, value in writes if name == channel)
    return [checkpoint["channel_values"].get(channel), *written]


def _restored(new: Any, seen: Any, real: Any) -> Any:
    if form(new) == form(seen):
        return real
    if type(new) is type(seen) is type(real) is dict:
        kept = seen.keys() & real.keys()
        return {k: _restored(v, seen[k], real[k]) if k in kept else v for k, v in new.items()}
    if type(new) is type(seen) is type(real) is list:
        reals: dict[bytes, list[Any]] = {}
        for masked, item in zip(seen, real, strict=True):
            reals.setdefault(form(masked), []).append(item)
        return [like.pop(0) if (like := reals.get(form(item))) else item for item in new]
    return new


def form(value: Any) -> bytes:
    """Equal for equal values, also those that hold a masked `SecretStr`, which refuses `==`."""
    try:
        return dumps_any_size(encode(values.dump(value), AnyLoaded, forms=Forms.CLEAR))
    except Refusal:
        return repr(value).encode(errors="replace")
