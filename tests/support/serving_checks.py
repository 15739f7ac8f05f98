"""What serving must keep to with any target: a state machine, and a watched `generate_many`."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from hypothesis import settings, stateful
from hypothesis import strategies as st
from support.serving_cases import ROWS, row_of

import specjax
from specjax import Status
from specjax._engine.generate import jitted_step

SETTINGS = settings(
    max_examples=12, stateful_step_count=25, deadline=None, derandomize=True, database=None
)
any_row = st.integers(0, ROWS - 1)


def only(row):
    return np.arange(ROWS) == row


class Pool(NamedTuple):
    owned: np.ndarray  # each row's pages, once it is certain that none is lost or has two owners
    page_size: int
    most: int  # pages for one request


class Serving(stateful.RuleBasedStateMachine):
    """Admits, steps, cancels and releases in any order.

    A subclass has a `target`, a `drafter`, a `state` of `ROWS` empty rows, `most_rounds` to run at
    once, `pools()`, and for each seed a `request` and what it gives `alone`.
    """

    def __init__(self):
        super().__init__()
        self.seeds, self.cancelled = {}, set()

    @stateful.rule(row=any_row, seed=st.integers(0, 39))
    def admit(self, row, seed):
        self.state = specjax.admit(
            self.target, self.drafter, self.state, row, self.request(seed), donate=True
        )
        self.seeds[row] = seed
        self.cancelled.clear()

    @stateful.rule(rounds=st.runner().flatmap(lambda self: st.integers(1, self.most_rounds)))
    def step(self, rounds):
        for _ in range(rounds):
            running = np.array(self.state.status) == Status.RUNNING
            self.state, info = jitted_step(self.target, self.drafter, self.state)
            assert np.array(info.count).any() == running.any()
            self.cancelled.clear()
            self.pages_add_up()

    @stateful.rule(row=any_row)
    def cancel(self, row):
        self.state = specjax.finish(self.state, only(row))
        self.cancelled.add(row)  # It has its pages until the target is next called.

    @stateful.rule(row=any_row)
    def release(self, row):
        self.state = specjax.release(self.target, self.drafter, self.state, only(row), donate=True)
        self.seeds.pop(row, None)
        self.cancelled.clear()

    @stateful.invariant()
    def pages_add_up(self):
        holding = (np.array(self.state.status) == Status.RUNNING) & np.array(
            self.state.progress.resident
        )
        slots = np.array(self.state.progress.committed) * holding
        for owned, page_size, most in self.pools():
            needed = np.minimum(-(-slots // page_size), most)
            assert all(owned[row] == needed[row] for row in set(range(ROWS)) - self.cancelled)

    @stateful.invariant()
    def outputs_are_those_alone(self):
        result = self.state.result()
        for row in range(ROWS):
            got = row_of(result, row)
            if row not in self.seeds:
                assert (got.tokens, got.status) == ([], Status.EMPTY)
                continue
            expected = self.alone(self.seeds[row])
            if got.status in (Status.RUNNING, Status.CANCELLED):
                assert got.tokens and got.tokens == expected.tokens[: len(got.tokens)]
            else:
                assert got == expected


class Served(NamedTuple):
    completions: list  # in the requests' order
    set_aside: bool  # whether a request was seen without its pages
    memory: Any


def serve(target, drafter, requests, **options):
    set_aside = []

    def watch(token):
        state = completions._state
        if state.progress.resident is not None:
            set_aside.append((np.array(state.running) & ~np.array(state.progress.resident)).any())

    watched = [dataclasses.replace(request, until=watch) for request in requests]
    completions = specjax.generate_many(target, drafter, watched, poll_every=4, **options)
    ended = sorted(completions, key=lambda completion: completion.id)
    return Served(ended, any(set_aside), completions.memory)
