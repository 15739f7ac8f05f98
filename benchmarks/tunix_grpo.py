"""Runs tunix's GRPO learner with specjax's rollouts, and times them beside tunix's own sampler's.

A tiny Qwen3 first learns to count with mistakes, and GRPO then rewards it for making fewer. At each
step the engines take turns on the same prompts and weights, and the learner gets `Recycle`'s
answers. `make benchmark-tunix` installs tunix and runs this.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.models.qwen3.model import ModelConfig, Qwen3
from tunix.rl import common
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import ClusterConfig, RLCluster, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig, RolloutOutput
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from specjax import drafters, models

NUMBERS = 64  # these are their own token ids, and the special tokens come after them
PAD, BOS, EOS = range(NUMBERS, NUMBERS + 3)
MISTAKES = 0.2  # the share of them in the text that the model first learns from
COMPILED = "/jax/core/compile/backend_compile_duration"


class Numbers:
    def encode(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def pad_id(self) -> int:
        return PAD

    def bos_id(self) -> int:
        return BOS

    def eos_id(self) -> int:
        return EOS


def counting(rng: np.random.Generator, *shape: int) -> np.ndarray:
    steps = np.where(rng.random(shape) < MISTAKES, rng.integers(NUMBERS, size=shape), 1)
    return steps.cumsum(-1) % NUMBERS


def reward(prompts: Sequence[str], completions: Sequence[str], **_: Any) -> list[float]:
    """The share of an answer's numbers that are one more than the last."""
    answers = (np.diff(Numbers().encode(text)) % NUMBERS == 1 for text in completions)
    return [float(right.sum() / max(len(right), 1)) for right in answers]


def causal_inputs(tokens: Any) -> tuple[Any, ...]:
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return tokens, positions, None, positions[:, :, None] >= positions[:, None]


def pretrained(args: argparse.Namespace, rng: np.random.Generator) -> nnx.Module:
    sizes = {"embed_dim": args.width, "hidden_dim": 3 * args.width, "num_heads": args.width // 32}
    sizes |= {"num_layers": args.layers, "num_kv_heads": 2, "head_dim": 32, "vocab_size": EOS + 2}
    config = ModelConfig(**sizes, rope_theta=10_000, norm_eps=1e-6)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Qwen3(config, rngs=nnx.Rngs(0))))
    state = jax.tree.map(lambda x: np.float32(rng.normal(x.ndim == 1, 0.02, x.shape)), shapes)
    optimizer = optax.adam(2e-3)

    def loss(state: nnx.State, tokens: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, state)(*causal_inputs(tokens[:, :-1]))[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit
    def train(state: nnx.State, moments: Any, tokens: jax.Array) -> Any:
        updates, moments = optimizer.update(jax.grad(loss)(state, tokens), moments)
        return optax.apply_updates(state, updates), moments

    moments = jax.jit(optimizer.init)(state)
    for _ in range(60):
        state, moments = train(state, moments, counting(rng, 2, args.prompt + args.new))
    return nnx.merge(graph, state)


class Turns:
    """Stands in for the `generate` of the cluster's engine, and runs the others beside it."""

    def __init__(self, cluster: RLCluster, config: RolloutConfig) -> None:
        self.engine, module = cluster.rollout, cluster.rollout.model()
        sizes = module.config.num_layers, module.config.num_kv_heads, module.config.head_dim
        theirs = VanillaRollout(module, Numbers(), CacheConfig(config.kv_cache_size, *sizes))
        plain = models.tunix_rollout(None)(
            rollout_actor=module,
            tokenizer=cluster.tokenizer,
            mesh=cluster.r2m[Role.ROLLOUT],
            rollout_config=config,
        )
        self.sides = {"tunix": theirs.generate, "plain": plain.generate}
        self.sides["Recycle"] = self.engine.generate
        self.seconds: list[dict[str, float]] = []
        self.compilations = 0
        jax.monitoring.register_event_duration_secs_listener(self.count)

    def count(self, event: str, seconds: float, **_: Any) -> None:
        self.compilations += event == COMPILED

    def __call__(self, prompts: list[str], config: RolloutConfig) -> RolloutOutput:
        step, names = len(self.seconds), list(self.sides)
        graph, state = jax.block_until_ready(nnx.split(self.engine.model()))
        seconds, outputs, compiled = {}, {}, {}
        for name in np.roll(names, step):
            began, before = time.perf_counter(), self.compilations
            outputs[name] = self.sides[name](prompts, config)
            seconds[name], compiled[name] = time.perf_counter() - began, self.compilations - before
        self.seconds.append(seconds)
        output, result = outputs["Recycle"], self.engine.last_result
        texts = output.left_padded_prompt_tokens, np.asarray(result.tokens).clip(0)
        trainers = np.asarray(
            common.compute_per_token_logps(
                graph, state, *texts, PAD, EOS, temperature=config.temperature
            )
        )
        # The trainer masks a sampled pad id, so only what comes up to one can be compared.
        error = max(
            abs(own - row[: len(own)])[np.cumsum(tokens == PAD) == 0].max(initial=0)
            for own, row, tokens in zip(output.logprobs, trainers, output.tokens, strict=True)
        )
        times = ", ".join(f"{n} {seconds[n]:.3f} s ({compiled[n]} compiled)" for n in names)
        each = (np.asarray(result.lengths) - 1).sum() / np.asarray(result.rounds).sum()
        print(
            f"step {step}: reward {np.mean(reward(prompts, output.text)):.3f}, {times}, "
            f"{each:.2f} tokens a round, {np.asarray(result.cached_tokens).sum()} prompt tokens "
            f"shared, logprobs within {error:.0e} of the trainer's",
            flush=True,
        )
        return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default, words in (
        ("steps", 10, "of GRPO; the first two compile, and are left out of the medians"),
        ("prompts", 4, "in a step"),
        ("samples", 8, "of each prompt"),
        ("prompt", 64, "its tokens"),
        ("new", 64, "an answer's tokens"),
        ("layers", 4, "of the model"),
        ("width", 256, "of the model, a multiple of 64"),
        ("nodes", 8, "in Recycle's trees"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, help=words)
    parser.add_argument("--lora", action="store_true", help="train only LoRA's weights")
    parser.add_argument("--apart", action="store_true", help="give rollouts half of the devices")
    args = parser.parse_args()
    if args.steps < 3 or (args.apart and jax.device_count() % 2):
        parser.error("it takes at least 3 steps, and --apart an even number of devices")

    halves = np.array(jax.devices()).reshape(1 + args.apart, -1, 1)
    training, rollouts = (jax.sharding.Mesh(halves[i], ("fsdp", "tp")) for i in (0, -1))
    rng = np.random.default_rng(0)
    actor = pretrained(args, rng)
    reference = nnx.clone(actor)
    if args.lora:
        lora = qwix.LoraProvider(module_path=".*(gate|up|down)_proj", rank=8, alpha=32.0)
        inputs = causal_inputs(jnp.ones((2, 2), int))
        actor = qwix.apply_lora_to_model(actor, lora, *inputs, rngs=nnx.Rngs(0))
    config = RolloutConfig(
        max_tokens_to_generate=args.new,
        max_prompt_length=args.prompt,
        kv_cache_size=args.prompt + args.new,
        return_logprobs=True,
    )
    cluster = RLCluster(
        actor=actor,
        reference=reference,
        tokenizer=Numbers(),
        cluster_config=ClusterConfig(
            role_to_mesh={Role.ACTOR: training, Role.REFERENCE: training, Role.ROLLOUT: rollouts},
            rollout_engine=models.tunix_rollout(drafters.Recycle(args.nodes)),
            rollout_config=config,
            training_config=RLTrainingConfig(
                actor_optimizer=optax.adam(1e-3 if args.lora else 2e-4),
                max_steps=args.steps,
                eval_every_n_steps=args.steps,
            ),
        ),
    )
    turns = cluster.rollout.generate = Turns(cluster, config)
    batches = counting(rng, args.steps, args.prompts, args.prompt - 1)  # the BOS comes first
    learner = GRPOLearner(cluster, GRPOConfig(num_generations=args.samples), reward)
    learner.train([{"prompts": np.array(list(map(Numbers().decode, b)))} for b in batches])
    for name in turns.sides:
        median = statistics.median(seconds[name] for seconds in turns.seconds[2:])
        ratio = statistics.median(seconds["tunix"] / seconds[name] for seconds in turns.seconds[2:])
        print(f"{name}: {median:.3f} s a rollout, {ratio:.2f} times as fast as tunix's sampler")


if __name__ == "__main__":
    main()
