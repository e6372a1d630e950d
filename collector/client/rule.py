"""The launch rule, as the job applies it to one launch at a time."""

import threading

import attrs

from collector.protocol.capture import CaptureOptions


@attrs.define
class _Counters:
    seen: int = 0
    matched: int = 0
    captured: int = 0


class LaunchRule:
    """Decides launches in the order they start, counting apart for each device."""

    def __init__(self, options: CaptureOptions, rank: int) -> None:
        self.options = options
        self.has_rank = options.has_rank(rank)
        self._counters: dict[int, _Counters] = {}
        self._lock = threading.RLock()

    def decide(self, name: str, device: int, step: int, in_range: bool) -> bool:
        options = self.options
        if not self.has_rank or not options.has_step(step):
            return False
        wanted = (in_range or options.range is None) and options.matches(name)
        with self._lock:
            counters = self._counters.setdefault(device, _Counters())
            counters.seen += 1
            if counters.seen <= options.launch_skip_before_match:
                return False
            if self.is_complete(device) or not wanted:
                return False
            counters.matched += 1
            if counters.matched <= options.launch_skip:
                return False
            counters.captured += 1
            return True

    def is_complete(self, device: int) -> bool:
        """Whether the launch count is reached."""
        limit = self.options.launch_count
        return limit is not None and self._counters.get(device, _Counters()).captured >= limit
