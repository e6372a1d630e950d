"""The function that the first release's `collector run` calls when a job imports torch."""

from collector.frameworks import registry


def attach_to_job() -> None:
    registry.attach_to_job("torch")
