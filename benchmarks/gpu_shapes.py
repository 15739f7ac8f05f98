"""The models and sizes that `gpu_check.py` measures, and the bytes that they take."""

from typing import NamedTuple


class Shape(NamedTuple):
    """A model's sizes, under the names of its config.json."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool

    @property
    def config(self) -> dict[str, object]:
        return self._asdict() | {"max_position_embeddings": 32_768, "eos_token_id": None}

    @property
    def pass_bytes(self) -> int:
        """The bfloat16 matrices that a pass reads whole: the layers' and the output's."""
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        rows = self.num_hidden_layers * (attention + 3 * self.intermediate_size) + self.vocab_size
        return 2 * rows * self.hidden_size

    @property
    def weight_bytes(self) -> int:
        embedding = 0 if self.tie_word_embeddings else 2 * self.vocab_size * self.hidden_size
        return self.pass_bytes + embedding

    @property
    def token_bytes(self) -> int:
        """One token's keys and values."""
        return 4 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim


SHAPES = {
    "Qwen3-8B": Shape("qwen3", 151_936, 4096, 12_288, 36, 32, 8, 128, False),
    "Llama-3.2-1B": Shape("llama", 128_256, 2048, 8192, 16, 32, 8, 64, True),
    "tiny": Shape("qwen3", 256, 128, 128, 1, 2, 1, 64, False),
}


class Sizes(NamedTuple):
    models: tuple[str, ...]
    batches: tuple[int, ...]
    nodes: tuple[int, int, int]  # a plain step, and two trees
    live: int  # a request's tokens when the timing begins
    capacity: int
    pool: int  # a paged cache's slots for each request
    rounds: int  # between two readings of the clock
    repeats: int
    compared: tuple[int, int]  # the requests and new tokens that are compared with plain decoding


REAL = Sizes(
    ("Qwen3-8B", "Llama-3.2-1B"), (1, 8, 32), (1, 16, 64), 1024, 8192, 1280, 8, 5, (8, 256)
)
REHEARSAL = Sizes(("tiny",), (1, 2), (1, 4, 8), 20, 64, 64, 1, 1, (2, 6))
