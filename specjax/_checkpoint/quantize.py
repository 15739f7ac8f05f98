"""Rounds a matrix to ggml's blocks as its rows are read."""

from typing import Any

import numpy as np

from specjax._checkpoint.tensor_file import LazyRows
from specjax._nn.formats.blocks import QuantizedRows

# For each value of `quantize=`: the type of the output matrix, and that of the others. An error in
# the output matrix goes straight into the logits.
RECIPES = {"q8_0": ("Q8_0", "Q8_0"), "q4_0": ("Q8_0", "Q4_0")}
_WITH_QUANTIZER = "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"


def check_recipe(quantize: Any) -> None:
    if quantize is not None and not (isinstance(quantize, str) and quantize in RECIPES):
        raise ValueError(f"quantize must be 'q8_0', 'q4_0' or None, got {quantize!r}")


def quantize_rows(name: str, tensor: Any, block_type: str) -> QuantizedRows:
    """The same bytes as llama.cpp's quantizer gives without an importance matrix."""
    import gguf

    if block_type not in _WITH_QUANTIZER:
        raise ValueError(
            f"{name} is {block_type} in this model, and specjax can only quantize to"
            f" {', '.join(_WITH_QUANTIZER)}: load the safetensors checkpoint with quantize="
        )
    kind = gguf.GGMLQuantizationType[block_type]
    blocks = LazyRows(
        len(tensor), lambda rows: gguf.quantize(tensor[rows].astype(np.float32), kind)
    )
    return QuantizedRows(block_type, tensor.shape, blocks)
