"""What continuous batching reads from its state between rounds. A stream does so very often."""

import functools
import operator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from specjax._sharding.mesh import all_gather_rows, to_host
from specjax._state.outputs import Outputs
from specjax._state.state import State
from specjax._status import Status
from specjax._util.devices import on_cpu


class RowStatus(NamedTuple):
    running: set[int]
    prefilling: set[int]  # those among them whose prompts have not been run to the end
    new_tokens: list[int]  # for each row


def read_status(state: State, mesh: Mesh | None) -> RowStatus:
    arrays = state.status, state.progress.committed, state.requests.prompt_lengths, state.lengths
    status, committed, prompt_lengths, lengths = (
        np.asarray(array).tolist() for array in (arrays if _is_on_host(mesh) else to_host(arrays))
    )
    running = {row for row, own in enumerate(status) if own == Status.RUNNING}
    prefilling = {row for row in running if committed[row] < prompt_lengths[row]}
    return RowStatus(running, prefilling, [*map(operator.sub, lengths, prompt_lengths)])


def read_outputs(state: State, row: int, mesh: Mesh | None) -> Outputs:
    """One row's. They may be views, so let go of them before the state is donated."""
    if _is_on_host(mesh):
        return jax.tree.map(lambda rows: np.asarray(rows)[row], state.outputs)
    return to_host(_gather_row(state.outputs, row, mesh))


def _is_on_host(mesh: Mesh | None) -> bool:
    return mesh is None and on_cpu()


@functools.partial(jax.jit, static_argnums=2)
def _gather_row(outputs: Outputs, row: int, mesh: Mesh | None) -> Outputs:
    return jax.tree.map(lambda rows: rows[row], all_gather_rows(outputs, mesh))
