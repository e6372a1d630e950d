"""A small job that fills every table through the client, with times that are easy to add up."""

US = 1000


def fill(client, slower_us=0):
    for step in range(2):
        at = (1000 + 1000 * step) * US
        own = {"step": step, "device": 0}
        with client.step(step), client.span("request", attributes={"id": f"=r{step}"}):
            with client.span("matmul", kind="op"):
                client.add_spans(
                    ["gemm", '=a,"b"'],
                    [at, at + 150 * US],
                    [(100 + slower_us) * US, 50 * US],
                    stream=1,
                    task=[2 * step, 2 * step + 1],
                    blocks=8,
                    op_type=["MatMul", "Add"],
                    engine="AI_CORE",
                    shapes=["2,3;3,4", ""],
                    counters={"cycles": [900, 70], "mac_ratio": [0.25, float("nan")]},
                    **own,
                )
            reduce = {"op_type": "all_reduce", "attributes": {"size_bytes": 64}, "stream": 2}
            client.add_spans(
                "ring", [at + 180 * US], 120 * US, kind="communication", **reduce, **own
            )
            client.add_spans("copy", [at + 400 * US], 10 * US, kind="memcpy", stream=1, **own)
        marks = {"step_start": -10, "forward_start": 0, "backward_end": 200, "step_end": 300}
        for name, offset in marks.items():
            client.mark(name, time_ns=at + offset * US, model=3, **own)
        client.add_memory(3000, time_ns=at)
        client.add_memory(4096 << step, device=0, time_ns=at)
        client.add_memory(1536, device=0, component="HCCL", time_ns=at)
    client.add_fusion("fused", ["a", "b"], model_name="net", input_bytes=512, weight_bytes=1024)
