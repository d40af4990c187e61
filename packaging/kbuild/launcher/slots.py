"""Decides which waiting compiler starts next, within the cores and memory that there are."""

import heapq
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Slots:
    def __init__(self, jobs: int, memory: int) -> None:
        self.jobs, self.memory = jobs, memory
        self._taken: list[int] = []
        self._waiting: list[tuple[float, int]] = []
        self._tickets = itertools.count()
        self._changed = threading.Condition()

    def _has_room(self, memory: int) -> bool:
        """A job that wants more than there is runs alone."""
        return not self._taken or (len(self._taken) < self.jobs and sum(self._taken) + memory <= self.memory)

    @contextmanager
    def taken(self, memory: int, urgency: float = 0) -> Iterator[None]:
        ticket = (-urgency, next(self._tickets))
        with self._changed:
            heapq.heappush(self._waiting, ticket)
            self._changed.wait_for(lambda: self._waiting[0] == ticket and self._has_room(memory))
            heapq.heappop(self._waiting)
            self._taken.append(memory)
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._taken.remove(memory)
                self._changed.notify_all()
