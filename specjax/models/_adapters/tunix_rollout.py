"""The rollout engine behind `tunix_rollout`. No other module imports tunix."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl import common, reshard, utils
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from specjax._engine.generate import generate
from specjax._protocols import Block, Drafter, Output
from specjax._sampling.options import Sampling
from specjax._sharding.mesh import to_host
from specjax._state.cost import Cost
from specjax._state.outputs import Result
from specjax._util.padding import bucket
from specjax._util.records import rebuild, record
from specjax.models._adapters.tunix import Cache, TunixModel, from_tunix


@record
class _Tempered(TunixModel):
    """Divides the logits, since tunix's logprobs come after the temperature but before top-k."""

    temperature: Any = 1.0

    def forward(self, cache: Cache, block: Block) -> tuple[Output, tuple[Cache, Cache]]:
        output, written = super().forward(cache, block)
        logits = output.logits.astype(jnp.float32) / self.temperature
        return dataclasses.replace(output, logits=logits), written


class Rollout(BaseRollout):
    """tunix's cluster passes the first four arguments, and may call from several threads."""

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig,
        drafter: Drafter | None,
        adaptive: bool,
        cost: Cost | None,
    ) -> None:
        from_tunix(rollout_actor)  # refuses other models now, not at the first step
        self._module = _on_mesh(rollout_actor, mesh, rollout_config.data_type)
        self._tokenizer, self._drafter = tokenizer, drafter
        self._adaptive, self._cost = adaptive, cost
        self._replicated = None if mesh.empty else jax.NamedSharding(mesh, jax.P())
        self._lock, self._calls = threading.Lock(), 0
        self.last_result: Result | None = None

    def generate(self, prompts: Sequence[str], rollout_config: RolloutConfig) -> RolloutOutput:
        config, pad = rollout_config, self.pad_id()
        rows = [self._encode(text) for text in ([prompts] if isinstance(prompts, str) else prompts)]
        width, longest = config.max_prompt_length, max(map(len, rows))
        if width is None or width < longest:
            width = bucket(longest, 1)
        padded = np.array([[pad] * (width - len(row)) + row for row in rows], np.int32)
        eos = [int(token) for token in config.eos_tokens or [self.eos_id()]]
        # tunix's sampler and its trainer both mask the pad id, wherever in a prompt it is.
        result = self._generate([row[row != pad] for row in padded], width, eos, config)
        tokens, lengths, logprobs = to_host((result.tokens, result.lengths, result.logprobs))
        # An answer's EOS is left out, as tunix's own sampler leaves it out.
        kept = (np.arange(tokens.shape[1]) < lengths[:, None]) & ~np.isin(tokens, eos)
        answers = _select(tokens, kept)
        return RolloutOutput(
            text=[self._tokenizer.decode(answer.tolist()) for answer in answers],
            logits=[],
            tokens=answers,
            left_padded_prompt_tokens=padded,
            logprobs=None if logprobs is None else _select(logprobs, kept),
        )

    def get_per_token_logps(self, prompt_tokens: jax.Array, completion_tokens: jax.Array) -> Any:
        """By the trainer's own function, so that a ratio of the two has no rounding in it."""
        with self._lock:
            graph, state = nnx.split(self._module)
        return common.compute_per_token_logps(
            graph, state, prompt_tokens, completion_tokens, self.pad_id(), self.eos_id()
        )

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """`params` may be only some of the weights, such as LoRA's.

        Without `filter_types`, tunix is moving them to or from the host, so they stay where it put
        them.
        """
        with self._lock:
            held = dict(nnx.to_flat_state(nnx.state(self._module)))
            new = {}
            for path, variable in nnx.to_flat_state(params):
                name = ".".join(map(str, path))
                if path not in held:
                    raise ValueError(f"the rollout model has no parameter {name}")
                array, old = variable.get_value(), held[path].get_value()
                if array.shape != old.shape:
                    raise ValueError(f"{name} must have shape {old.shape}, got {array.shape}")
                new[path] = array if array.dtype == old.dtype else array.astype(old.dtype)
            arrays = list(new.values())
            if filter_types is not None:
                arrays = reshard.reshard_pytree(arrays, [held[p].get_value().sharding for p in new])
            nnx.update(self._module, nnx.from_flat_state(zip(new, arrays, strict=True)))

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        return self._module

    def _encode(self, text: str) -> list[int]:
        bos = self._tokenizer.bos_id()  # tunix takes an id of 0 to mean that there is none
        return self._tokenizer.dedup_bos_ids([bos] * bool(bos) + list(self._tokenizer.encode(text)))

    def _generate(
        self, prompts: list[np.ndarray], width: int, eos: list[int], config: RolloutConfig
    ) -> Result:
        sampling, temperature = _sampling(config)
        seed = 0 if config.seed is None else config.seed
        key = jax.random.key(seed) if isinstance(seed, int | np.integer) else seed
        # This commits the first call's state to the mesh, as the memory does every later one's.
        # Otherwise the second call would compile its prefill again.
        key = jax.device_put(key, self._replicated)
        with self._lock:
            # The trainer may update a module that it shares while the rounds run.
            model = from_tunix(rebuild(self._module))
            result = generate(
                _Tempered(**vars(model), temperature=np.float32(temperature)),
                self._drafter,
                prompts,
                max_new_tokens=config.max_tokens_to_generate,
                capacity=width + config.max_tokens_to_generate,
                eos_token_ids=eos,
                sampling=sampling,
                # tunix passes the same seed at every step.
                key=jax.random.fold_in(key, self._calls),
                logprobs=0 if config.return_logprobs else None,
                memory=self.last_result and self.last_result.memory,
                adaptive=self._adaptive,
                cost=self._cost,
            )
            result.raise_for_status()
            self.last_result, self._calls = result, self._calls + 1
        return result


def _sampling(config: RolloutConfig) -> tuple[Sampling, float]:
    """The options for `_Tempered`'s logits, and its temperature. Greedy logprobs are raw."""
    if config.top_p is None or config.temperature == 0:
        return Sampling(), 1.0
    if not 0 < config.temperature < np.inf:
        raise ValueError(f"temperature must be finite and at least 0, got {config.temperature}")
    top_k, top_p = max(config.top_k or 0, 0), min(config.top_p, 1.0)
    return Sampling(temperature=1.0, top_k=top_k, top_p=top_p), config.temperature


def _on_mesh(module: nnx.Module, mesh: jax.sharding.Mesh, dtype: Any) -> nnx.Module:
    """The actor itself if it is on `mesh`, so that there is nothing to update. Otherwise a copy."""
    graph, state = nnx.split(module)
    if mesh.empty or utils.get_pytree_mesh_info(state) == mesh:
        return module

    def cast(array: jax.Array) -> jax.Array:
        return array.astype(dtype) if dtype and jnp.issubdtype(array.dtype, jnp.floating) else array

    specs = nnx.get_partition_spec(state)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    return nnx.merge(graph, reshard.reshard_pytree(jax.tree.map(cast, state), shardings))


def _select(rows: np.ndarray, kept: np.ndarray) -> list[np.ndarray]:
    return [row[mask] for row, mask in zip(rows, kept, strict=True)]
