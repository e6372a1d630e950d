"""Embeds the service in an asyncio application, and watches a job as it runs.

python examples/embedded.py
"""

import asyncio
import collections
import os
import sys
import tempfile
from pathlib import Path

import collector


async def main(folder: str) -> None:
    counts: collections.Counter[str] = collections.Counter()
    async with collector.serve(listen=f"unix:{folder}/c.sock", output=folder) as server:
        server.subscribe(lambda batch: counts.update(batch.names), kinds={"op"})
        job = await asyncio.create_subprocess_exec(
            sys.executable,
            Path(__file__).with_name("numpy_job.py"),
            env=os.environ | {"COLLECTOR_ADDRESS": server.address},
        )
        async for event in server.events():
            print(event.kind, event.path)
            if event.kind == "run_closed":
                break
        await job.wait()
    print(dict(counts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(scratch))
