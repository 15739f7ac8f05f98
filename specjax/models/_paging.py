"""Lets a built-in model keep its cache in pages."""

from collections.abc import Callable
from typing import Any, Self

import jax
from flax import nnx

from specjax._nn import kv_cache
from specjax._nn.kv_cache import Paging
from specjax._util.checks import INT32, static_int


class Pageable(nnx.Module):
    """A model that passes `self.paging` to each `KvCache` that it makes."""

    paging: Paging | None = None

    def paged(self, *, pages: int, page_size: int = 16) -> Self:
        """See `Model.paged`."""
        page_size = static_int("page_size", page_size, 1, INT32.max // 2)
        pages = static_int("pages", pages, 1, INT32.max // page_size)
        return self._with_paging(Paging(pages, page_size))

    @property
    def reserve(self) -> Callable[[Any, jax.Array], tuple[Any, jax.Array]] | None:
        return None if self.paging is None else kv_cache.reserve

    def _with_paging(self, paging: Paging | None) -> Self:
        twin = jax.tree.map(lambda weights: weights, self)
        twin.paging = paging
        return twin
