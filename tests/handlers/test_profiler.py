from tests.support import by_name, fates, names, rows


def test_a_name_has_the_same_hash_in_every_run_and_is_stored_once(record):
    def work(client):
        client.add_spans("gemm", range(1000), 1)

    [label] = rows(record(work), "labels")
    assert (label["name"], label["name_hash"]) == ("gemm", 4035720209141592600)
    assert rows(record(work), "labels") == [label]


def test_a_span_keeps_its_engine_blocks_and_origin(record):
    def work(client):
        kernels = ["Conv_MemSet", "Conv_AtomicClean", "Conv"]
        client.add_spans(kernels, [1, 2, 3], 1, engine="AI_CORE", blocks=[1, 2, 24], stream=5)

    spans = by_name(record(work))
    assert [span["origin"] for span in spans.values()] == ["Conv", "Conv", None]
    assert [spans["Conv"][key] for key in ("engine", "blocks", "stream")] == ["AI_CORE", 24, 5]


def test_a_disabled_kind_is_filtered_in_the_job(record):
    def work(client):
        with client.span("range"), client.span("op", kind="op"):
            client.add_spans("kernel", [1, 2], 1)
        assert client._recorder.writer.head == 1

    run = record(work, record="op")
    assert (names(run), fates(run.spans)) == (["op"], (1, 3, 0))
