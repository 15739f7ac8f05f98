"""From a checkpoint's files to weights on devices. Empty, so that reading needs no JAX."""
