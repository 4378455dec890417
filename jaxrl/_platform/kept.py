"""What a process keeps from one run for the next, within bounds."""

import collections
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from jax.extend.backend import register_backend_cache

Item = TypeVar("Item")


class Kept(Generic[Item]):
    """The items that were used last, up to a total size. `jax.clear_caches()` drops them."""

    def __init__(self, what: str, capacity: int) -> None:
        self._capacity = capacity
        self._items: collections.OrderedDict[Hashable, tuple[Item, int]] = collections.OrderedDict()
        self._lock = threading.Lock()
        register_backend_cache(self, f"jaxrl's {what}")

    def get(self, key: Hashable) -> Item | None:
        """The item under `key`, if it is still kept."""
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: Hashable, item: Item, size: int = 1) -> None:
        """Keeps an item, in place of those that have gone unused longest."""
        with self._lock:
            self._items[key] = item, size
            while sum(size for _, size in self._items.values()) > self._capacity:
                self._items.popitem(last=False)

    def cache_clear(self) -> None:
        """Drops all items."""
        with self._lock:
            self._items.clear()
