"""Compares loaded models' weights, whatever their formats."""

import numpy as np

from specjax._checkpoint.weight_loaders import ExpertMatrices, parts
from specjax._nn.formats import FORMATS
from specjax._nn.linear import Linear


def weights_of(model):
    """Each matrix as `[outputs, inputs]`, whatever its format, and each other array."""
    for part, loader in zip(parts(model)[0], model.sources.loaders, strict=True):
        if isinstance(part, Linear):
            sizes = part.outputs * (1 + part.gated), part.inputs, part.gated
            stored = np.asarray(part.matrix)
            for matrix in stored if isinstance(loader, ExpertMatrices) else [stored]:
                yield np.asarray(FORMATS[part.format].unpack(matrix, *sizes), np.float32)
            part = part.bias
        if part is not None:
            yield np.asarray(part)


def assert_same_weights(model, expected, atol=0):
    for found, wanted in zip(weights_of(model), weights_of(expected), strict=True):
        np.testing.assert_allclose(found, wanted, atol=atol, rtol=0)
