"""Which pages each request holds. Pages are promised when it starts, and taken as it needs them."""

import dataclasses
from collections import Counter

_Prefix = tuple[int, tuple[int, ...]]  # the page before, and a page's tokens


@dataclasses.dataclass
class Holding:
    pages: list[int]
    promised: int  # beyond those


class Pool:
    """A request never waits for a page once it has started, so none is ever thrown out."""

    def __init__(self, pages: int, page_size: int, *, shares: bool) -> None:
        self.page_size, self._shares = page_size, shares
        self._free = list(reversed(range(pages)))
        self._promised = 0
        self.holders: Counter[int] = Counter()
        self._by_prefix: dict[_Prefix, int] = {}
        self._prefix_of: dict[int, _Prefix] = {}

    def admit(self, prompt: list[int], length: int) -> tuple[Holding, int] | None:
        """Room for `length` tokens, and how many of the prompt's are stored already, or None.

        Those may still be on their way, so prompts must be read in the order that they came.
        """
        size, shared = self.page_size, list[int]()
        # The last token is always read, for its logits.
        runs = [tuple(prompt[i - size : i]) for i in range(size, len(prompt), size) if self._shares]
        for run in runs:
            if (page := self._by_prefix.get((shared[-1] if shared else -1, run))) is None:
                break
            shared.append(page)
        holding, known = Holding(shared, -(-length // size) - len(shared)), len(shared)
        if holding.promised > len(self._free) - self._promised:
            return None
        self._promised += holding.promised
        self.holders.update(shared)
        self.extend(holding, len(prompt))
        for i in range(known, len(runs)):
            prefix = self._prefix_of[holding.pages[i]] = holding.pages[i - 1] if i else -1, runs[i]
            self._by_prefix[prefix] = holding.pages[i]
        return holding, known * size

    def extend(self, holding: Holding, length: int) -> None:
        while len(holding.pages) * self.page_size < length:
            holding.pages.append(page := self._free.pop())
            self.holders[page] = 1
            holding.promised -= 1
            self._promised -= 1

    def release(self, holding: Holding) -> None:
        self._promised -= holding.promised
        for page in holding.pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                self._free.append(page)
                if page in self._prefix_of:
                    del self._by_prefix[self._prefix_of.pop(page)]
