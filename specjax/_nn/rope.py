"""What a layer's attention makes of positions."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position embeddings. A pair of channels whose frequency is 0 is left as it is.

    Attributes:
        inv_freq: `head_dim / 2` values, scaled, each exact in float32.
        attention_factor: YaRN's. It multiplies the rotated channels of queries and keys.
        temperature_scale: as in Llama 4, the query at a position is multiplied by
            `1 + temperature_scale * log(1 + position // temperature_period)`.
    """

    inv_freq: tuple[float, ...]
    attention_factor: float = 1.0
    temperature_scale: float = 0.0
    temperature_period: int = 1
