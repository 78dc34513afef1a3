"""Which pages of the KV cache are free, and which hold a known prefix. It touches no memory."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def first_in_window(seen: int, window: int) -> int:
    """The earliest page that a token after `seen` others attends to."""
    return max(seen - window, 0) // PAGE


def most_in_window(window: int, ahead: int) -> int:
    """The pages that a window can touch, with so many tokens `ahead` of it."""
    return pages_for(window + ahead) + 1


def digest(earlier: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page, by its tokens and the digest of the page before it."""
    return hashlib.sha256(earlier + array("q", tokens).tobytes()).digest()


class PagePool:
    """Pages count from 1, since page 0 starts with the zeros that padding reads.

    A page that nobody uses keeps its prefix until it is needed for another, the longest idle first.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = OrderedDict.fromkeys(range(1, count + 1))
        self._users: dict[int, int] = {}
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def cached(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of as much of this prefix as is there."""
        pages = []
        for each in digests:
            if not (page := self._pages.get(each)):
                break
            pages.append(page)
        return pages

    def take(self, cached: Sequence[int], count: int) -> list[int] | None:
        """`count` pages that start with the `cached` ones. None if there is no room."""
        if count - sum(page in self._users for page in cached) > len(self._free):
            return None
        for page in cached:
            self._free.pop(page, None)
        pages = [*cached]
        while len(pages) < count:
            page, _ = self._free.popitem(last=False)
            self._pages.pop(self._digests.pop(page, b""), None)
            pages.append(page)
        for page in pages:
            self._users[page] = self._users.get(page, 0) + 1
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a page that has been filled to later requests."""
        if self._pages.setdefault(digest, page) == page:
            self._digests[page] = digest

    def give_back(self, pages: Sequence[int]) -> None:
        """A prefix loses its end first, as that is of no use without its start."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digests)
