"""What `specjax` exports, imported on first use."""

# ruff: noqa: F401
from specjax._engine.continuous_batching import Completions, generate_many
from specjax._engine.generate import generate, init
from specjax._engine.prefix_cache import PrefixCache
from specjax._engine.requests import Request
from specjax._engine.row_pool import RowPool
from specjax._engine.rows import admit, init_rows, release
from specjax._engine.score import Scores, score
from specjax._engine.sequence import Completion
from specjax._engine.tune import tune
from specjax._nn.recurrent import scan_path, scan_tree
from specjax._protocols import Block, Context, Drafter, Output, Pass, Proposal, Setup, Target
from specjax._round.step import propose, step, verify
from specjax._sampling.noise import Noise as Noise
from specjax._sampling.options import Sampling as Sampling
from specjax._sampling.user_processor import History
from specjax._state.cost import Cost
from specjax._state.outputs import Info, Result
from specjax._state.state import State, finish
from specjax._status import Status
