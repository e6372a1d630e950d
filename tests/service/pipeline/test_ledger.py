"""The ledger keeps its sums, whatever is resent, lost, or seen by a service before this one."""

from hypothesis import given
from hypothesis import strategies as st

from collector.protocol.packets import Totals
from collector.service.pipeline.ledger import Ledger
from collector.vocabulary.clients import ClientRecord
from tests.service.in_memory import batch
from tests.support import fates

FATES = st.sampled_from(["arrives", "is lost", "arrives twice", "is resent after a restart"])


def receive(ledger, spans):
    if ledger.is_new(spans):
        ledger.count_gap(spans)
        ledger.count_spans(stored=len(spans))


@given(st.lists(st.tuples(st.integers(1, 9), FATES), max_size=12))
def test_every_span_that_was_sent_is_stored_once_or_counted_as_dropped(batches):
    ledger, sent = Ledger(ClientRecord(client=1)), 0
    for seq, (count, fate) in enumerate(batches, 1):
        sent += count
        spans = batch(count, seq=seq, total=sent)
        if fate != "is lost":
            receive(ledger, spans)
        if fate == "is resent after a restart":
            ledger = Ledger(ledger.revise())
        if fate not in ("arrives", "is lost"):
            receive(ledger, spans)
    ledger.count_totals(Totals(spans_sent=sent))
    lost = sum(count for count, fate in batches if fate == "is lost")
    assert fates(ledger.record.spans) == (sent - lost, 0, lost)


def test_a_clients_running_totals_count_once_across_a_restart():
    ledger = Ledger(ClientRecord(client=1))
    ledger.count_totals(Totals(spans_filtered=3, spans_dropped=1))
    ledger = Ledger(ledger.revise())
    ledger.count_totals(Totals(spans_filtered=5, spans_dropped=1))
    assert fates(ledger.record.spans) == (0, 5, 1)
