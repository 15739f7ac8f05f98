"""A decoder's architecture. Each of `families` parses its own config.json into this."""

import dataclasses

from specjax._nn.rope import Rope


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    """A mixture of `count` experts, of which each token goes through `top_k`."""

    count: int
    top_k: int
    width: int  # an expert's intermediate size
    normalize: bool  # whether the chosen experts' probabilities are scaled to a sum of 1
    shared_width: int | None = None  # of an expert that every token goes through
    dense_layers: tuple[int, ...] = ()  # those with an ordinary MLP
    # The stored names: of the mixture in a layer, and within that, of the router and of the two
    # tensors that hold all experts, unless each expert has its own.
    module: str = "mlp"
    router: str = "gate"
    stacks: tuple[str, str] = "experts.gate_up_proj", "experts.down_proj"


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything but the weights that decides what a decoder computes."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_context: int
    tied: bool  # whether the output head is the embedding table
    rope: Rope
    eos_token_ids: tuple[int, ...] = ()
    qkv_bias: bool = False
    output_bias: bool = False  # of attention's output projection; the output head never has one
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] = ()  # each layer's sliding window; empty if none has one
    window_rope: Rope | None = None  # for the layers with a window
    layers_without_rope: tuple[int, ...] = ()
    gelu: bool = False  # whether the MLP's gate is GELU, in its tanh form, and not SiLU
    norm_offset: float = 0.0  # what a norm's scale exceeds its stored weight by
    embedding_scale: float | None = None
    score_scale: float | None = None  # in place of `head_dim ** -0.5`
    residual_scale: float = 1.0  # multiplies what each half of a layer adds
    logit_scale: float = 1.0
    experts: ExpertsConfig | None = None
    rotary_dim: int | None = None  # the channels that RoPE rotates, if not all of a head's
    # The stored names of a layer's norms, or None for one that it lacks.
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_out_norm: str | None = None

    @property
    def layer_windows(self) -> tuple[int | None, ...]:
        return self.windows or (None,) * self.layers

    @property
    def layer_ropes(self) -> list[Rope]:
        sliding, none = self.window_rope or self.rope, Rope((0.0,) * (self.head_dim // 2))
        ropes = [self.rope if window is None else sliding for window in self.layer_windows]
        return [none if i in self.layers_without_rope else rope for i, rope in enumerate(ropes)]
