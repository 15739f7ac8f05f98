"""From logits to a token: the options, the noise, the processors and the draw."""
