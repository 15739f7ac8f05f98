"""What every built-in model offers, whatever its family and wherever its weights lie."""

from typing import Any, Protocol, Self

from specjax._protocols import Target


class Model(Target, Protocol):
    """A built-in `Target`, whose cache is opaque. Get one from `from_pretrained`."""

    @property
    def vocab_size(self) -> int:
        """The width of its logits."""

    @property
    def max_context(self) -> int:
        """How many positions it has."""

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The checkpoint's EOS ids."""

    @property
    def dtype(self) -> Any:
        """The dtype of its weights, or its `dtype=` if they are quantized."""

    def paged(self, *, pages: int, page_size: int = 16) -> Self:
        """The same model, sharing its weights, whose requests share a pool of cache pages.

        Args:
            pages: the size of the pool, which holds `pages * page_size` tokens.
            page_size: tokens a page, from 1.
        """
