"""The toys of `specjax.testing` under short names, and plain decoding in NumPy."""

import numpy as np

from specjax import testing
from specjax._util.records import record
from specjax.testing._toys import Stateless as Stateless
from specjax.testing._toys import mixed as mixed

Toy, Bigram = testing.ToyTarget, testing.BigramTarget
Fixed, Scripted = testing.FixedDrafter, testing.ScriptedDrafter
counting = Bigram.counting

BUSHY = (-1, 0, 0, 1, 2, 2, 5, 5)


@record
class ByPrompt(Scripted):
    """Finds each request's script by its first token, whichever row it is in."""

    def propose(self, state, context):
        own = Scripted(self.script[context.text[:, 0]], self.parents)
        return own.propose(state, context)


def decode(target, prompt, budget, eos=(), choose=lambda logits, text: logits.argmax()):
    """Plain decoding in NumPy, with no cache."""
    text = list(prompt)
    for _ in range(budget):
        text.append(int(choose(target.logits(text), text)))
        if text[-1] in eos:
            break
    return text[len(prompt) :]


def outputs(result):
    tokens, lengths = np.asarray(result.tokens), np.asarray(result.lengths)
    assert all((row[n:] == -1).all() for row, n in zip(tokens, lengths, strict=True))
    return [row[:n].tolist() for row, n in zip(tokens, lengths, strict=True)]
