"""Tells work that a wait may be for from work that was going on anyway, such as a heartbeat."""

from collections.abc import Mapping

import attrs


@attrs.define
class Streaks:
    """Since when each thread or child has made progress, with no gap as long as the timeout."""

    _times: dict[int, tuple[int, int]] = attrs.Factory(dict)  # its first and its latest progress
    _timeout_ns: float = 0

    def update(self, latest_ns: Mapping[int, int], timeout_s: float) -> None:
        """Those that are not given are forgotten."""
        before, self._times, self._timeout_ns = self._times, {}, timeout_s * 1e9
        for who, ns in latest_ns.items():
            first_ns, last_ns = before.get(who, (ns, ns))
            self._times[who] = (first_ns if ns - last_ns < self._timeout_ns else ns), ns

    def is_new(self, who: int, wait_began_ns: int) -> bool:
        """Work is handed out a little before the wait for it begins."""
        return self._times[who][0] > wait_began_ns - self._timeout_ns / 2
