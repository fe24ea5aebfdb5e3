"""Who holds which part of the two caches. Only integers: the runner has the storage."""

from bisect import insort
from heapq import heappop, heappush

import numpy as np

from whisperjet.engine.runner import CROSS_BLOCK, Extent


class CrossPool:
    """First fit, so that memory which is never needed is never touched."""

    def __init__(self, positions: int) -> None:
        self._size = positions
        self._taken: list[Extent] = []

    def __len__(self) -> int:
        return len(self._taken)

    def allocate(self, length: int, spare: int = 0) -> Extent | None:
        """Keeps out of the last `spare` positions."""
        start = 0
        for taken in (*self._taken, Extent(self._size, 0)):
            if start + _rounded(length) <= min(taken.offset, self._size - _rounded(spare)):
                insort(self._taken, extent := Extent(start, length))
                return extent
            start = taken.offset + _rounded(taken.length)
        return None

    def free(self, extent: Extent) -> None:
        self._taken.remove(extent)


def _rounded(length: int) -> int:
    return -(-length // CROSS_BLOCK) * CROSS_BLOCK


class Sequence:
    __slots__ = ("length", "pages", "slot")

    def __init__(self, slot: int, pages: list[int], length: int) -> None:
        self.slot, self.pages, self.length = slot, pages, length


class PageTable:
    """Self-attention pages, which the beams of one window share and copy on write."""

    def __init__(self, pages: int, page_size: int, n_text_ctx: int) -> None:
        self.page_size = page_size
        self.blocks = np.zeros((pages, -(-n_text_ctx // page_size)), np.int32)
        """Each sequence's pages, in the row of its slot."""
        self._holders = [0] * pages
        self._free_pages, self._free_slots = list(range(pages)), list(range(pages))

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free_pages)

    def start(self) -> Sequence:
        return self._sequence([], 0)

    def extend(self, sequence: Sequence, count: int, copies: list[tuple[int, int]]) -> None:
        """Makes room for `count` more tokens. A shared page that they would land in is added to `copies`."""
        pages = sequence.pages
        if sequence.length % self.page_size and self._holders[pages[-1]] > 1:
            shared = pages.pop()
            self._holders[shared] -= 1
            copies.append((shared, self._append(sequence)))
        sequence.length += count
        while len(pages) * self.page_size < sequence.length:
            self._append(sequence)

    def branch(self, sequences: list[Sequence], parents: list[int]) -> list[Sequence]:
        """One sequence for each of `parents`, which index `sequences`. Those with no child are freed."""
        for index, sequence in enumerate(sequences):
            if index not in parents:
                self.free(sequence)
        return [
            self._fork(sequences[parent]) if parent in parents[:child] else sequences[parent]
            for child, parent in enumerate(parents)
        ]

    def free(self, sequence: Sequence) -> None:
        for page in sequence.pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                heappush(self._free_pages, page)
        self.blocks[sequence.slot] = 0
        self._free_slots.append(sequence.slot)

    def _fork(self, parent: Sequence) -> Sequence:
        for page in parent.pages:
            self._holders[page] += 1
        child = self._sequence(parent.pages.copy(), parent.length)
        self.blocks[child.slot] = self.blocks[parent.slot]
        return child

    def _sequence(self, pages: list[int], length: int) -> Sequence:
        return Sequence(self._free_slots.pop(), pages, length)

    def _append(self, sequence: Sequence) -> int:
        page = heappop(self._free_pages)
        self._holders[page] = 1
        self.blocks[sequence.slot, len(sequence.pages)] = page
        sequence.pages.append(page)
        return page
