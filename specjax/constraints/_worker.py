"""A script that reads a pattern and writes its automaton: int16 [S, 257], the start state first.

Its arguments are the most states, seconds and bytes. It imports no JAX, so it starts quickly.
"""

import array
import contextlib
import sys

END = 256  # the column that is not negative in an accepting state
REFUSED, TOO_MANY_STATES, OUT_OF_MEMORY = 10, 11, 12  # exit codes

# What outlines-core's messages mean, given a well-formed pattern and every byte as a token.
_REASONS = {
    "incompatible": "a part of it matches no text",
    "building NFA": "it nests too deeply, as a long list of optional properties does",
}


def main(max_states: int, seconds: int, memory: int) -> int:
    from outlines_core import Index, Vocabulary  # type: ignore[import-untyped]

    _limit(seconds, memory)
    vocabulary = Vocabulary(END, {bytes([byte]): [byte] for byte in range(END)})
    # outlines-core builds a searcher, which stops at its first match: without the anchor, `a|ab`
    # would never write "ab". The empty branch is such a match, and spares it the states for a
    # match that begins later, which can be far more than the pattern's own. The prefix "xx" moves
    # the real start state past those that the empty branch changes, and is skipped below.
    pattern = rf"xx(?:{sys.stdin.buffer.read().decode()})\z|x\z|"
    try:
        index = Index(pattern, vocabulary)
        transitions = index.get_transitions()
    except MemoryError:
        return OUT_OF_MEMORY
    except ValueError as error:
        reason = next((why for words, why in _REASONS.items() if words in str(error)), error)
        print(reason, file=sys.stderr)
        return REFUSED
    start = index.get_initial_state()
    for _ in "xx":
        start = transitions.pop(start).get(ord("x"))
    if start not in transitions:
        print("it matches no text", file=sys.stderr)
        return REFUSED
    if len(transitions) > max_states:
        print(len(transitions), file=sys.stderr)
        return TOO_MANY_STATES

    states = dict.fromkeys([start, *sorted(transitions)])
    numbers = {state: number for number, state in enumerate(states)}
    table = array.array("h", [-1]) * (len(states) * (END + 1))
    for state, row in transitions.items():
        first = numbers[state] * (END + 1)
        for byte, after in row.items():
            table[first + byte] = numbers.get(after, -1)
    sys.stdout.buffer.write(table)
    return 0


def _limit(seconds: int, memory: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds, resource.RLIMIT_AS: memory}
    for kind, most in limits.items():
        with contextlib.suppress(ValueError, OSError):  # A lower limit stands, or none can be set.
            resource.setrlimit(kind, (most, most))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
