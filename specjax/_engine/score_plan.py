"""Plans the passes that score texts, so that a prefix which several have is computed once.

A target cannot be rewound, since a ring buffer or a recurrent state has lost what came before. So
branches share a prefix in the two ways that the protocol allows. Those that fit in a block are run
as a draft tree, of which nothing is committed. A longer one starts from a copy of the cache.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np


class Trie:
    """A node for each distinct prefix of the texts. A leaf is scored, but never run.

    Attributes:
        texts: for each text, the node of each of its tokens.
        tokens, parents, depths: int32, by node. A root's parent is -1.
        children: by node.
        sizes: by node, how many nodes of its subtree must be run.
    """

    def __init__(self, texts: Sequence[np.ndarray], parts: int = 1) -> None:
        """The texts are split into `parts` of about equal work, which share no node."""
        order = sorted(range(len(texts)), key=lambda i: texts[i].tobytes())
        ordered = [texts[i] for i in order]
        shared = np.array([0, *map(_common_prefix, ordered, ordered[1:])])
        work = np.array([len(text) for text in ordered]) - shared
        part = (np.cumsum(work) - (work + 1) // 2) * parts // (work.sum() + 1)
        shared[1:][np.diff(part) > 0] = 0

        self.texts = list(texts)
        previous, count, fields = np.zeros(0, np.int32), 0, []
        for i, text, first in zip(order, ordered, shared, strict=True):
            new = np.arange(count, count + len(text) - first, dtype=np.int32)
            self.texts[i] = previous = np.concatenate([previous[:first], new])
            parents = np.concatenate([[-1], previous])[first:-1]
            fields.append([text[first:], parents, np.arange(first, len(text))])
            count += len(new)
        self.tokens, self.parents, self.depths = np.concatenate(fields, 1, dtype=np.int32)

        self.children: list[list[int]] = [[] for _ in range(count)]
        self.sizes = [0] * count
        for node, parent in reversed(list(enumerate(self.parents.tolist()))):
            self.sizes[node] += bool(self.children[node])
            if parent >= 0:
                self.children[parent].append(node)
                self.sizes[parent] += self.sizes[node]

    def branches(self, node: int) -> list[int]:
        """The children that must be run, smallest subtree first."""
        inner = (child for child in self.children[node] if self.sizes[child])
        return sorted(inner, key=self.sizes.__getitem__)

    def subtree(self, node: int) -> list[int]:
        """The nodes that must be run, each after its parent."""
        nodes = [node]
        for parent in nodes:
            nodes += self.branches(parent)
        return nodes


def _common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.concatenate([a[:length] != b[:length], [True]]).argmax())


@dataclasses.dataclass
class Step:
    """One row's part in one pass."""

    nodes: list[int]  # of the trie, each after its parent
    path: list[int]  # the indices into `nodes` to commit
    restore: int | None = None  # which copy of the cache to go back to, before the pass
    save: int | None = None  # which copy to overwrite, after the commit


def plan(trie: Trie, width: int, trees: bool) -> list[list[Step]]:
    """Jobs: sequences of steps, each of which begins at position 0 and needs no other.

    Args:
        width: the most nodes of a step.
        trees: whether a node of a step may have a sibling.
    """
    jobs: list[list[Step]] = []
    for root in np.flatnonzero(trie.depths == 0).tolist():
        if trie.sizes[root]:
            for step in _Planner(trie, width, trees).steps(root, trie.branches(root), 0):
                if trie.depths[step.nodes[0]] == 0:
                    jobs.append([])
                jobs[-1].append(step)
    return jobs


@dataclasses.dataclass(frozen=True)
class _Planner:
    trie: Trie
    width: int
    trees: bool

    def steps(self, root: int, branches: list[int], copy: int) -> list[Step]:
        """Runs `root`, whose ancestors are committed, and these of its branches.

        The copies of the cache below number `copy` are in use. The largest branch comes last and
        needs none kept for it, so their number grows with the logarithm of the trie's size.
        """
        steps: list[Step] = []
        restore = None
        while True:
            step, rest = self._fill(root, branches)
            step.restore, restore = restore, None
            steps.append(step)
            if not rest:
                return steps
            *others, (root, branches) = rest
            for other in others:
                own = self.steps(*other, copy + 1)
                own[0].restore, restore = restore, None
                steps += own
                # At position 0 a target ignores what its cache holds.
                if self.trie.depths[root] > 0 and any(each.path for each in own):
                    step.save = restore = copy

    def _fill(self, root: int, branches: list[int]) -> tuple[Step, list[tuple[int, list[int]]]]:
        """One step, and the roots with their branches that are left to run after its commit."""
        trie, nodes, path = self.trie, [root], [0]
        while True:
            taken = 0
            for branch in branches if self.trees else ():
                if len(nodes) + trie.sizes[branch] > self.width:
                    break
                nodes += trie.subtree(branch)
                taken += 1
            branches = branches[taken:]
            if len(branches) != 1 or len(nodes) == self.width:
                break
            path.append(len(nodes))
            nodes.append(branches[0])
            branches = trie.branches(branches[0])
        if not branches:
            return Step(nodes, []), []
        if len(branches) == 1 or self.width == 1:
            return Step(nodes, path), [(branch, trie.branches(branch)) for branch in branches]
        # A block has one root, so the fork is left uncommitted, to be that of its branches' blocks.
        fork = nodes[path.pop()]
        return Step(nodes, path), [(fork, group) for group in self._group(branches)]

    def _group(self, branches: list[int]) -> Iterator[list[int]]:
        """Each group is one branch, or several that fit in a block with their parent."""
        group: list[int] = []
        size = 1
        for branch in branches:
            if group and not (self.trees and size + self.trie.sizes[branch] <= self.width):
                yield group
                group, size = [], 1
            group.append(branch)
            size += self.trie.sizes[branch]
        yield group
