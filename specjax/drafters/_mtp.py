"""The multi-token prediction head that Qwen3.5's checkpoints carry as `mtp.*`."""

import dataclasses
import functools

import jax

from specjax._checkpoint.config import fields
from specjax._checkpoint.families.qwen3_5 import read_gated_layer
from specjax._util.records import record
from specjax.drafters._head import Stack
from specjax.drafters._source import Source, validate_shared
from specjax.drafters._stepwise import Stepwise


@record
class Mtp(Stepwise):
    """Drafts a chain or a tree from the target's final state. Get one from `from_pretrained`."""

    def _encode_features(self, features: jax.Array, live: jax.Array) -> jax.Array:
        return features[:, :, 0]

    def _layer_inputs(self, joined: jax.Array, states: jax.Array, live: jax.Array) -> tuple:
        return self.stack.layer_config.project(joined, self.fuse, live), None


def read_mtp(source: Source) -> Mtp:
    """The head has no config of its own: its layer is like the target's attention layers."""
    reader, target = source.reader, source.target
    values = fields.section(source.saved, "text_config") or source.saved
    hidden = fields.size(values, "hidden_size")
    source.check_sizes(
        hidden_size=hidden,
        vocab_size=fields.size(values, "vocab_size"),
        layers=fields.size(values, "num_hidden_layers"),
    )
    if (count := fields.size(values, "mtp_num_hidden_layers", default=1, least=0)) > 1:
        raise fields.unimplemented("mtp_num_hidden_layers", count, "1")
    if target.config is None:
        raise ValueError("an MTP head needs a target from models.from_pretrained")
    if not source.has("mtp.fc.weight"):
        raise ValueError("it has no MTP head; transformers drops mtp.* when it saves a model")
    config = dataclasses.replace(target.config, layers=1, windows=(), norm_offset=1.0)
    norm = functools.partial(reader.scale, size=hidden, offset=config.norm_offset)
    stack = Stack(
        embedding=validate_shared("embed_tokens", config, target.embedding),
        layers=(read_gated_layer(reader, config, "mtp.layers.0."),),
        state_norm=norm("mtp.norm"),
        output=validate_shared("lm_head", config, target.output),
        config=config,
        implementation=reader.implementation,
        cache_dtype=reader.dtype,
    )
    return Mtp(
        stack=stack,
        taps=source.taps((target.config.layers,)),
        tap_size=hidden,
        width=1,
        depth=3,
        nodes=4,
        token_norm=norm("mtp.pre_fc_norm_embedding"),
        hidden_norm=norm("mtp.pre_fc_norm_hidden"),
        fuse=reader.matrix("mtp.", ["fc"], 2 * hidden, hidden),
    )
