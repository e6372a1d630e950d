"""Knows which queues a loader feeds, as a wait on one of those is a wait for data."""

import threading
import weakref


class LoaderQueues:
    """A thread other than the main one that takes batches is a feeder. What it fills is fed."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._fed: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def notice_batch(self) -> bool:
        """Returns whether this thread is a feeder."""
        self._thread.feeds = threading.get_ident() != threading.main_thread().ident
        return bool(self._thread.feeds)

    def notice_put(self, queue: object) -> None:
        if getattr(self._thread, "feeds", False):
            self._fed[id(queue)] = queue

    def is_fed(self, queue: object) -> bool:
        return id(queue) in self._fed
