"""What a recorder needs of native code that records in the same process."""

from typing import Protocol

from collector.client.frame import Frame, Scope
from collector.client.rule import LaunchRule
from collector.protocol.capture import CaptureOptions


class Bridge(Protocol):
    """Native spans and Python's nest in one another, take ids from one counter, share one rule."""

    def enclosing(self, innermost: Frame) -> Frame:
        """`innermost`, or a stand-in for a native span that has begun inside it."""

    def push(self, token: int, kept_id: int | None, scope: Scope) -> int:
        """Opens a span and returns a new id. If it is not kept, `kept_id` is its parent's.

        The caller chooses the token, below zero, so that it has it even if it is interrupted.
        """

    def pop(self, token: int, duration_ns: int) -> int:
        """Closes the span of this token, if it is open. Returns the time of its native children."""

    def failed_operator(self) -> int:
        """The id of this thread's last operator if that threw, else NONE."""

    def new_rule(self, options: CaptureOptions) -> LaunchRule: ...
