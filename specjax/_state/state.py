"""What one round hands to the next."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax._backends.dispatch import Implementation
from specjax._capabilities import memory_of
from specjax._sharding.mesh import all_gather_rows, mesh_of
from specjax._state.outputs import Outputs, Result
from specjax._state.requests import Progress, Requests
from specjax._state.tree_budget import TreeBudget
from specjax._status import Status
from specjax._util.checks import Arguments
from specjax._util.records import on_mesh, record, static

# In place of a status, and never outside a program: the rounds take such a request for one that has
# ended, except that it keeps its pages.
_PAUSED = -1


@record
class State:
    """Requests between rounds. Get one from `init` or `init_rows`.

    It shares no buffer with their arguments, so it is safe to donate.

    Attributes:
        status: int32 [B], a `Status`.
        text: int32 [B, capacity], prompt and output, then -1.
        lengths: int32 [B], the tokens in `text`. The last is pending: not yet in the cache.
        cache: the target's. On a mesh it is opaque.
    """

    status: jax.Array = on_mesh(padding=int(Status.EMPTY))
    text: jax.Array
    lengths: jax.Array
    cache: Any = on_mesh(per_device=True)
    draft: Any = on_mesh(per_device=True)  # the drafter's state
    requests: Requests
    progress: Progress
    tree_budget: TreeBudget | None = on_mesh(per_device=True)  # None if the tree's size is fixed
    logits_processor: Any = on_mesh(shared=True)
    vocab_size: int = static()
    nodes: int = static()  # the most that a round runs
    drafter_name: str = static()
    jumps_forward: bool = static()  # whether a constraint's forced tokens are added to the drafts
    implementation: Implementation = static()
    # For a prefix cache: whether a finished request keeps its pages until they have been saved.
    keeps_finished: bool = static()
    # The result's width, for a state that was made under `jit` and so cannot read its budgets.
    width: int | None = static(None)

    @property
    def running(self) -> jax.Array:
        """bool [B]: the requests that have not ended."""
        return self.status == int(Status.RUNNING)

    @property
    def waiting(self) -> jax.Array:
        # The running requests whose prompts are not yet prefilled.
        return self.running & (self.progress.committed < self.requests.prompt_lengths)

    @property
    def paused(self) -> jax.Array:
        return self.status == _PAUSED

    @property
    def max_depth(self) -> int:
        return self.progress.accepted_by_depth.shape[-1]

    @property
    def memory(self) -> Any:
        return memory_of(self.draft)

    @property
    def outputs(self) -> Outputs:
        limits = self.requests.prompt_lengths, self.requests.budgets
        return Outputs(self.status, self.text, self.lengths, *limits, self.progress)

    def with_requests(self, **changes: Any) -> "State":
        return dataclasses.replace(self, requests=dataclasses.replace(self.requests, **changes))

    def with_progress(self, **changes: Any) -> "State":
        return dataclasses.replace(self, progress=dataclasses.replace(self.progress, **changes))

    def result(self) -> Result:
        """The output so far. It stays valid after the state is donated."""
        return all_gather_rows(self.outputs, mesh_of(self)).result(self.width, self.memory)


def require_same_drafter(drafter: Any, state: State) -> None:
    if (name := type(drafter).__name__) != state.drafter_name:
        raise TypeError(f"drafter must be the {state.drafter_name} that `init` got, got {name}")


def finish(state: State, which: Any, *, status: Status = Status.CANCELLED) -> State:
    """Ends the running requests among `which`, bool [B]. They keep the tokens that they have.

    The new state takes over the old one's buffers, so donating it ends both.

    Args:
        status: what they end with.
    """
    which = Arguments(B=len(state.status)).flags("which", which, "B")
    if Status(status) == Status.RUNNING:
        raise ValueError("status must be one that ends a request, got RUNNING")
    ended = jnp.where(which & state.running, int(status), state.status)
    return dataclasses.replace(state, status=ended)


def pause_prefills(state: State) -> State:
    """Lets rounds run while some prompts are half prefilled. Undo it with `resume_prefills`."""
    return dataclasses.replace(state, status=jnp.where(state.waiting, _PAUSED, state.status))


def resume_prefills(state: State) -> State:
    status = jnp.where(state.paused, int(Status.RUNNING), state.status)
    return dataclasses.replace(state, status=status)
