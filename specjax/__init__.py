"""Speculative decoding for JAX: several tokens a pass, and the same output."""

from specjax import drafters, ops
from specjax._generate import generate, init
from specjax._pace import Cost
from specjax._protocols import Block, Context, Drafter, Output, Pass, Proposal, Setup, Target
from specjax._round import propose, step, verify
from specjax._state import Info, Result, State, finish
from specjax._status import Status
from specjax._tune import tune

__all__ = [
    "Block",
    "Context",
    "Cost",
    "Drafter",
    "Info",
    "Output",
    "Pass",
    "Proposal",
    "Result",
    "Setup",
    "State",
    "Status",
    "Target",
    "drafters",
    "finish",
    "generate",
    "init",
    "ops",
    "propose",
    "step",
    "tune",
    "verify",
]
