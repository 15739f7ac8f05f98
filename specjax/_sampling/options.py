"""The sampling options, and their checks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._util.checks import Arguments, is_traced, numpy_for
from specjax._util.records import record


@record
class Sampling:
    """How tokens are chosen. Each option is a scalar or one value for each request.

    They apply in this order: bias, repetition, presence and frequency, temperature, top-k, top-p,
    min-p. All are data: changing one does not recompile.

    Attributes:
        temperature: 0 is greedy.
        top_k: keeps the k likeliest; 0 keeps all.
        top_p: keeps the fewest likeliest whose probability, after top-k, reaches p.
        min_p: keeps what is at least this fraction of the likeliest.
        repetition_penalty: divides a positive logit, and multiplies a negative one, of any token
            in the prompt or the output.
        presence_penalty: is subtracted for any token in the output.
        frequency_penalty: is subtracted for each time that a token is in the output.
        min_new_tokens: bans the EOS ids until this many tokens are out.
        logit_bias: [V] or [B, V], added to the logits; -inf bans a token.
    """

    temperature: Any = 0.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition_penalty: Any = 1.0
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0
    min_new_tokens: Any = 0
    logit_bias: Any = None


# Each test fails for NaN.
_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "temperature": ("finite and at least 0", lambda x: (x >= 0) & (x < np.inf)),
    "top_k": ("at least 0", lambda x: x >= 0),
    "top_p": ("above 0 and at most 1", lambda x: (x > 0) & (x <= 1)),
    "min_p": ("from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "repetition_penalty": ("finite and above 0", lambda x: (x > 0) & (x < np.inf)),
    "presence_penalty": ("finite", lambda x: abs(x) < np.inf),
    "frequency_penalty": ("finite", lambda x: abs(x) < np.inf),
    "min_new_tokens": ("at least 0", lambda x: x >= 0),
    "logit_bias": ("finite or -inf", lambda x: x < np.inf),
}


def parse_sampling(sampling: Sampling, batch: int, vocab_size: int, has_key: bool) -> Sampling:
    """With every option as [B], and the bias as [B, V] or None. Concrete bad values raise."""
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a specjax.Sampling, got {type(sampling).__name__}")
    options = {
        name: _parse_option(name, value, batch, vocab_size)
        for name, value in vars(sampling).items()
        if not (name == "logit_bias" and value is None)
    }
    if not has_key and (is_traced(options["temperature"]) or options["temperature"].any()):
        raise ValueError("sampling needs a key, such as key=jax.random.key(0), unless it is greedy")
    return dataclasses.replace(sampling, **options)


def out_of_range(sampling: Sampling) -> jax.Array:
    """bool [B]: the requests with an invalid option. Traced values can only be checked here."""
    options = [(name, value) for name, value in vars(sampling).items() if value is not None]
    allowed = [_RANGES[name][1](value).reshape(len(value), -1).all(1) for name, value in options]
    return ~jnp.stack(allowed).all(0)


def _parse_option(name: str, value: Any, batch: int, vocab_size: int) -> Any:
    xp = numpy_for(value)
    label, array = f"sampling.{name}", xp.asarray(value)
    arguments = Arguments(B=batch, V=vocab_size)
    each = (vocab_size,) if name == "logit_bias" else ()
    shape = "B " * (array.ndim > len(each)) + "V" * len(each)
    if name in ("top_k", "min_new_tokens"):
        array = arguments.narrowed(label, array, shape)
    elif any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        arguments.shape(label, array.shape, shape)
        array = array.astype(np.float32)
    else:
        raise TypeError(f"{label} must hold numbers, got {value!r}")
    words, allowed = _RANGES[name]
    if xp is np and not allowed(array).all():
        raise ValueError(f"{label} must be {words}, got {array[~allowed(array)].flat[0]:g}")
    return xp.broadcast_to(array, (batch, *each))
