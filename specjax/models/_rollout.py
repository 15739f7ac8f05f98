"""specjax as the rollout engine of tunix's RL learners."""

import functools
from collections.abc import Callable
from typing import Any

from specjax._protocols import Drafter
from specjax._state.cost import Cost


def tunix_rollout(
    drafter: Drafter | None, *, adaptive: bool = True, cost: Cost | None = None
) -> Callable[..., Any]:
    """A `rollout_engine` for tunix's `ClusterConfig`, whose actor is a `Qwen3` or a `Llama3`.

    It follows the `RolloutConfig` and gives logprobs as tunix's own sampler does, but draws with a
    new key at each call. The drafter's memory is carried from call to call. The engine that tunix
    makes from it, `cluster.rollout`, has its latest `Result` in `last_result`.

    Args:
        drafter: such as `drafters.Recycle()`, or None for plain decoding.
        adaptive: as in `generate`.
        cost: likewise.
    """
    from specjax.models._adapters.tunix_rollout import Rollout

    return functools.partial(Rollout, drafter=drafter, adaptive=adaptive, cost=cost)
