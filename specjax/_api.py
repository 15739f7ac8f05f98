"""What `specjax` exports, imported on first use."""

# ruff: noqa: F401
from specjax._generate import generate, init
from specjax._layers._recurrent import scan_path, scan_tree
from specjax._pace import Cost
from specjax._pool import RowPool
from specjax._protocols import Block, Context, Drafter, Output, Pass, Proposal, Setup, Target
from specjax._round._step import propose, step, verify
from specjax._sampling.noise import Noise as Noise
from specjax._sampling.options import Sampling as Sampling
from specjax._serving._batching import Completion, Completions, generate_many
from specjax._serving._entry import Request
from specjax._serving._rows import admit, init_rows, release
from specjax._state import Info, Result, State, finish
from specjax._status import Status
from specjax._tune import tune
