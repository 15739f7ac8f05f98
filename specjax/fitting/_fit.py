"""Trains a head to give the target's own distributions, over the steps that it will draft."""

import functools
import itertools
import logging
import math
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

try:
    import optax  # type: ignore[import-untyped]

    from specjax.fitting._blank import Blank, with_trained
except ModuleNotFoundError as error:
    raise ImportError(f"fitting needs {error.name}: install specjax with its [fit] extra") from None

from specjax._capabilities import TargetCapabilities
from specjax._checkpoint.config import Config
from specjax._protocols import Target
from specjax._sampling.options import Sampling
from specjax._util.checks import static_int
from specjax.drafters import DFlash, Eagle3, Mtp, from_pretrained
from specjax.drafters._pretrained import AnyHead
from specjax.drafters._source import parse_taps
from specjax.fitting._texts import Texts, generate_texts
from specjax.fitting._unroll import unroll_blocks, unroll_steps

_log = logging.getLogger("specjax.fitting")

_GENERATION_SHARE = 0.5  # of `seconds`
_WARM_UP = 0.03  # of the training
_DEPTH_DECAY = 0.8  # each depth's weight in the loss, relative to the depth above it
_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.95))


def fit_head(
    kind: type[AnyHead],
    target: Target,
    prompts: Iterable[Sequence[int]],
    folder: str | os.PathLike[str],
    *,
    steps: int | None = None,
    seconds: float | None = None,
    length: int = 256,
    depth: int = 3,
    taps: Sequence[int] | None = None,
    draft_vocab_size: int | None = None,
    batch: int = 2,
    learning_rate: float = 2e-3,
    sampling: Sampling | None = None,
    seed: int = 0,
) -> AnyHead:
    """Fits a new head, saves it in its published format, and returns it as loaded from there.

    Progress goes to the logger "specjax.fitting", at level INFO.

    Args:
        kind: `drafters.Eagle3`, `drafters.Mtp` or `drafters.DFlash`.
        target: a model from `models.from_pretrained`.
        prompts: lists of token ids. The target continues each to `length` tokens, past any EOS.
        folder: where to save it. It must not hold a checkpoint already.
        steps: how many updates to make.
        seconds: a limit for the whole call, of which the first half goes to writing texts, so
            `prompts` may be endless. Give this, `steps` or both.
        depth: how many drafts in a row it is trained on, and the returned head's depth.
        taps: three hidden states for `Eagle3`, any number for `DFlash`; each after a layer.
        draft_vocab_size: `Eagle3` keeps this many tokens, the commonest. By default 8192.
        batch: texts in each update.
        learning_rate: Adam's, at its peak. It falls to 0 as the steps or the time run out.
        sampling: for the texts. By default temperature 0.7 and top-k 50.
        seed: for the texts, the first weights and the order of training.
    """
    began = time.monotonic()
    config = _validate_target(kind, target)
    if steps is None and seconds is None:
        raise ValueError("give steps=, seconds= or both")
    for name, value in (("seconds", seconds), ("learning_rate", learning_rate)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value!r}")
    steps = None if steps is None else static_int("steps", steps, 1)
    depth, batch = static_int("depth", depth, 1, 64), static_int("batch", batch, 1)
    length = static_int("length", length, depth + 2, config.max_context)
    taps = _parse_taps(kind, taps, config.layers)
    columns = _parse_draft_vocab_size(kind, draft_vocab_size, config.vocab_size)
    folder = _make_empty_folder(folder)

    texts = generate_texts(
        target,
        prompts,
        length=length,
        taps=(*taps, config.layers),
        sampling=Sampling(0.7, top_k=50) if sampling is None else sampling,
        key=jax.random.key(seed),
        deadline=began + _GENERATION_SHARE * (seconds or math.inf),
    )
    texts.states[:, :, -1] *= config.logit_scale  # the target's logits are made from these
    _log.info("wrote %d tokens in %.0f s", texts.tokens.size, time.monotonic() - began)
    rng = np.random.default_rng(seed)
    blank = Blank(
        kind, target, taps, depth, _pick_draft_vocab(texts, columns, config.vocab_size), rng
    )
    deadline = began + (seconds or math.inf)
    trained = _train(blank, texts, depth, batch, learning_rate, steps or math.inf, deadline, rng)
    blank.save(trained, folder)
    return from_pretrained(folder, target, depth=depth)


def _train(
    blank: Blank,
    texts: Texts,
    depth: int,
    batch: int,
    learning_rate: float,
    steps: float,
    deadline: float,
    rng: np.random.Generator,
) -> dict[int, Any]:
    """The rate falls to 0 as the steps or the time run out."""
    trained, moments = blank.trained, jax.jit(_ADAM.init)(blank.trained)
    count = len(texts.tokens)
    order = itertools.chain.from_iterable(rng.permutation(count) for _ in itertools.count())
    positions = texts.states.shape[1] - depth
    began, losses = time.monotonic(), []
    progress = 0.0
    for step in itertools.count(1):
        chosen = list(itertools.islice(order, batch))
        rate = learning_rate * min((progress + 1e-3) / _WARM_UP, 1 - progress)
        trained, moments, loss = _update(
            *(trained, moments, blank.head, Texts(texts.tokens[chosen], texts.states[chosen])),
            rng.integers(positions, size=-(-2 * positions // depth), dtype=np.int32),
            np.float32(rate),
            depth,
        )
        losses.append(float(loss))
        if not math.isfinite(losses[-1]):
            raise FloatingPointError(
                f"the loss is {losses[-1]} at step {step}: lower learning_rate"
            )
        now, before = time.monotonic(), progress
        began = now if step == 1 else began  # the first step's time is compilation
        progress = max(step / steps, 1 if now >= deadline else (now - began) / (deadline - began))
        if int(progress * 10) > int(before * 10):
            _log.info("step %d: loss %.3f", step, np.mean(losses))
            losses.clear()
        if progress >= 1:
            break
    return trained


@functools.partial(jax.jit, static_argnums=6)
def _update(
    trained: Any,
    moments: Any,
    head: AnyHead,
    texts: Texts,
    positions: jax.Array,
    rate: jax.Array,
    depth: int,
) -> tuple[Any, Any, jax.Array]:
    loss, gradients = jax.value_and_grad(
        lambda trained: _loss(with_trained(head, trained), texts, positions, depth)
    )(trained)
    updates, moments = _ADAM.update(gradients, moments)
    return jax.tree.map(lambda x, update: x - rate * update, trained, updates), moments, loss


def _loss(head: AnyHead, texts: Texts, positions: jax.Array, depth: int) -> jax.Array:
    """The cross-entropy against the target. DFlash costs more, so it drafts only at `positions`."""
    states = texts.states.astype(jnp.float32)
    features, final = states[:, :, :-1], states[:, :, -1]
    if isinstance(head, DFlash):
        logits = unroll_blocks(head, features, texts.tokens, positions)
    else:
        logits = unroll_steps(head, features, texts.tokens, depth)
        positions = jnp.arange(logits.shape[1])
    wanted = jax.nn.softmax(final @ head.stack.output.matrix.T)
    wanted = wanted[:, positions[:, None] + 1 + jnp.arange(depth)[None]]
    weights = np.float32(_DEPTH_DECAY) ** np.arange(depth, dtype=np.float32)
    return optax.softmax_cross_entropy(logits, wanted).mean((0, 1)) @ (weights / weights.sum())


def _pick_draft_vocab(texts: Texts, count: int, vocab_size: int) -> np.ndarray:
    """The commonest tokens, ascending. Ties go to low ids, which tokenizers give common tokens."""
    uses = np.bincount(texts.tokens.ravel(), minlength=vocab_size)
    return np.sort(np.argsort(-uses, kind="stable")[:count]).astype(np.int32)


def _validate_target(kind: Any, target: Any) -> Config:
    if kind not in (Eagle3, Mtp, DFlash):
        raise TypeError(f"kind must be the class drafters.Eagle3, Mtp or DFlash, got {kind!r}")
    if not isinstance(config := TargetCapabilities(target).config, Config):
        raise TypeError(
            f"target must come from models.from_pretrained, got {type(target).__name__}"
        )
    if kind is Mtp and config.experts is not None:
        raise ValueError("an Mtp head would have the target's experts, which fit_head cannot train")
    return config


def _parse_taps(kind: type, taps: Sequence[int] | None, layers: int) -> tuple[int, ...]:
    if kind is Mtp:
        if taps is not None:
            raise ValueError("an Mtp head reads the final state, so it takes no taps")
        return (layers,)
    if taps is None:
        usual = 2, layers // 2, layers - 3
        return usual if layers > 6 else (1, max(layers // 2, 1), max(layers - 1, 1))
    taps = parse_taps(taps)
    if not all(1 <= tap <= layers for tap in taps):
        raise ValueError(f"taps must be from 1 to the target's {layers} layers, got {taps}")
    if kind is Eagle3 and len(taps) != 3:
        raise ValueError(f"an Eagle3 head reads 3 taps, got {len(taps)}")
    return taps


def _parse_draft_vocab_size(kind: type, draft_vocab_size: int | None, vocab_size: int) -> int:
    if draft_vocab_size is None:
        return min(8192, vocab_size) if kind is Eagle3 else vocab_size
    if kind is not Eagle3:
        raise ValueError(f"only Eagle3 has a draft_vocab_size; {kind.__name__} uses the target's")
    return static_int("draft_vocab_size", draft_vocab_size, 1, vocab_size)


def _make_empty_folder(name: str | os.PathLike[str]) -> Path:
    """Made now, so that a bad path does not cost the training."""
    folder = Path(name).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    if held := [*folder.glob("config.json"), *folder.glob("model*.safetensors")]:
        raise FileExistsError(f"{held[0]} would be overwritten: give a new folder")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write to {folder}")
    return folder
