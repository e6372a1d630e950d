"""The attributes of a `c10d::` operator, for the fallback. `cpp/collectives.h` explains them."""

import collections
from typing import Any

import attrs
import torch

from collector.client.instrument import ignoring
from collector.vocabulary.kinds import NONE


@attrs.define
class _Group:
    """What has been seen of one process group."""

    last_count: int = 0
    messages_counted: int = 0
    last_was_a_message: bool = False
    messages: collections.Counter[tuple[str, int]] = attrs.Factory(collections.Counter)

    def next_collective(self, count: int, is_a_message: bool) -> int:
        if self.last_was_a_message and count == self.last_count + 1:
            self.messages_counted += 1
        self.last_count, self.last_was_a_message = count, is_a_message
        return count - self.messages_counted + 1


class Collectives:
    """Numbers one process's collectives, sends and receives."""

    def __init__(self) -> None:
        self._groups: dict[str, _Group] = collections.defaultdict(_Group)

    def describe(self, name: str, arguments: tuple[Any, ...]) -> dict[str, Any] | None:
        """None for any other operator."""
        if not name.startswith("c10d::"):
            return None
        found: dict[str, Any] = {}
        with ignoring(StopIteration, RuntimeError, AttributeError):
            boxed = next(each for each in arguments if isinstance(each, torch.ScriptObject))
            group = torch.distributed.ProcessGroup.unbox(boxed)
            found = {"group": group.group_name, "group_size": group.size()}
            found["size_bytes"] = 0 if "barrier" in name else max(map(_size_bytes, arguments))
            seen = self._groups[group.group_name]
            if is_a_message := "send" in name or "recv" in name:
                direction = "to" if "send" in name else "from"
                peer = NONE if "any_source" in name else arguments[2]
                seen.messages[direction, peer] += 1
                found |= {"group_rank": group.rank(), direction: peer}
                found["message"] = seen.messages[direction, peer]
            seq = seen.next_collective(group._get_sequence_number_for_group(), is_a_message)
            found |= {} if is_a_message else {"seq": seq}
        return found


def _size_bytes(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_size_bytes, value))
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
    return value.numel() * value.element_size() if is_plain else 0
