"""Pictures of rounds and results: HTML in a notebook, text in a terminal."""

from specjax.pictures._acceptance import acceptance
from specjax.pictures._mask import mask
from specjax.pictures._picture import Picture
from specjax.pictures._text import text
from specjax.pictures._tree import tree

__all__ = ["Picture", "acceptance", "mask", "text", "tree"]
