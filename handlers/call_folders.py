"""How launches and dumps are filed."""

from collector.nodes import ClientInfo


def call_path(client: ClientInfo, device: int, step: int) -> list[str]:
    """The folders of a call: its process, its device and its step."""
    return [
        # Process ids repeat across containers and restarts, so the client's id is there too.
        f"rank{client.rank}-pid{client.pid}-{client.id & 0xFFFFFFFF:08x}",
        "host" if device < 0 else f"device{device}",
        "no-step" if step < 0 else f"step{step}",
    ]
