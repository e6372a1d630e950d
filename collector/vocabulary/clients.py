"""What is known of each client: who it is, and what has become of its data."""

import collections
import operator
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class Counts:
    """What became of a client's spans or dumps: recorded = stored + filtered + dropped."""

    recorded: int = 0
    stored: int = 0
    filtered: int = 0
    dropped: int = 0


@attrs.define(kw_only=True)
class ClientRecord:
    """A client, and what has become of its data. The highest revision is the current one."""

    client: int
    revision: int = 0
    rank: int = 0
    pid: int = 0
    host: str = ""
    command: str = ""
    imported: bool = False
    epoch_offset_ns: int = 0
    clock_offset_ns: int = 0  # of that, how far its host's clock was behind the service's
    capture: str = "{}"
    # open; closed (it said goodbye); ended (its process is gone, and its memory was read to the
    # end); or cut (its connection ended first, so what it recorded after that is unknown)
    state: str = "open"
    spans_recorded: int = 0
    spans_stored: int = 0
    spans_filtered: int = 0
    spans_dropped: int = 0
    spans_unfinished: int = 0
    dumps_recorded: int = 0
    dumps_stored: int = 0
    dumps_filtered: int = 0
    dumps_dropped: int = 0
    attributes_dropped: int = 0
    rows_dropped: int = 0
    resume: str = "{}"  # cursors, with which a restarted service carries on

    @property
    def spans(self) -> Counts:
        return Counts(
            recorded=self.spans_recorded,
            stored=self.spans_stored,
            filtered=self.spans_filtered,
            dropped=self.spans_dropped,
        )

    def lose_all(self) -> None:
        """Counts what was stored as dropped: the run has been deleted."""
        self.spans_dropped += self.spans_stored
        self.dumps_dropped += self.dumps_stored
        self.spans_stored = self.dumps_stored = self.spans_unfinished = 0

    def counters(self) -> collections.Counter[str]:
        return collections.Counter({name: getattr(self, name) for name in COUNTERS})

    def row(self) -> dict[str, Any]:
        return dict(zip(_CLIENT_FIELDS, _client_values(self), strict=True))


_CLIENT_FIELDS = tuple(attrs.fields_dict(ClientRecord))
COUNTERS = tuple(
    n for n in _CLIENT_FIELDS if n.startswith(("spans", "dumps", "attributes", "rows"))
)
_client_values = operator.attrgetter(*_CLIENT_FIELDS)
