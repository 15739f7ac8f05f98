"""Finds llama.cpp's fastest setting for each of its modes."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from llama_cpp_peer import Peer, Setting

from specjax._cli._run import Run, speed

_LOOKUPS = [("cache", 0, drafts) for drafts in (1, 2, 3, 7)] + [
    ("simple", ngram, drafts) for ngram, drafts in ((1, 3), (2, 3), (2, 7), (3, 3), (3, 7))
]


def sweep(start: Callable[[], Peer], prompts: Sequence[list[int]]) -> dict[str, Any]:
    """The winners, under "chosen", and every speed that was measured, under "trials"."""
    trials = []

    def race(settings: Sequence[Setting]) -> dict[Setting, list[Run]]:
        runs: dict[Setting, list[Run]] = {setting: [] for setting in settings}
        # New processes, so that no lookup remembers a prompt from an earlier race.
        with contextlib.closing(start()) as peer:
            for prompt, setting in itertools.product(prompts, settings):
                runs[setting].append(peer.measure(setting, prompt))
        for setting in settings:
            result = speed(runs[setting])
            trials.append(setting._asdict() | result._asdict())
            print(*setting, f"{result.decode_tokens_per_second:.1f} tokens/s", file=sys.stderr)
        return runs

    def fastest(runs: dict[Setting, list[Run]], figure: str = "decode") -> Setting:
        field = f"{figure}_tokens_per_second"
        return max(runs, key=lambda setting: getattr(speed(runs[setting]), field))

    both = (True, False)
    loadings = race([Setting(flash, huge) for flash in both for huge in both])
    plain = fastest(loadings)
    prefill = plain._replace(flash_attention=fastest(loadings, "prefill").flash_attention)
    chosen = {"llama": plain, "prefill": prefill}
    lookups = race([Setting(*plain[:2], *lookup) for lookup in _LOOKUPS])
    for kind in ("cache", "simple"):
        best = fastest({each: runs for each, runs in lookups.items() if each.lookup == kind})
        # What is best for one token need not be best for several.
        chosen[f"llama-{kind}"] = fastest(race([best._replace(flash_attention=x) for x in both]))
    return {
        "chosen": {mode: setting._asdict() for mode, setting in chosen.items()},
        "prompts": len(prompts),
        "trials": trials,
    }
