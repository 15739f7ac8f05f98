"""What `chat` and `serve` share: a paged model, and a `generate_many` that streams."""

import argparse
from collections.abc import Iterable
from typing import Any, NamedTuple

import specjax
from specjax._cli import _costs, _loading
from specjax._cli._arguments import DEFAULT_CONTEXT

PAGE_SIZE = 16


class Model(NamedTuple):
    target: Any
    drafter: Any
    cost: specjax.Cost | None
    context: int

    def stream(
        self, requests: Iterable[specjax.Request | None], **options: Any
    ) -> specjax.Completions:
        options |= {"capacity": self.context, "cost": self.cost, "stream": True}
        return specjax.generate_many(self.target, self.drafter, requests, **options)


def load(arguments: argparse.Namespace, pages: int | None = None, contexts: int = 1) -> Model:
    """Without `pages`, the pool has room for so many whole `contexts`."""
    target = _loading.load_target(arguments)
    context = arguments.max_context or min(target.max_context, DEFAULT_CONTEXT)
    if context > target.max_context:
        raise ValueError(f"--max-context is {context}, and the model has {target.max_context}")
    least = -(-context // PAGE_SIZE)
    if pages is not None and pages < least:
        raise ValueError(f"--pages must be at least {least} for a --max-context of {context}")
    drafter = _loading.load_drafter(
        arguments.drafter, target, arguments.model, revision=arguments.revision
    )
    cost = _costs.load(_costs.setup(arguments.model, target))
    # The spare page is for the copy that a request makes of a page that it shares in part.
    paged = target.paged(pages=pages or contexts * least + 1, page_size=PAGE_SIZE)
    return Model(paged, drafter, cost, context)
