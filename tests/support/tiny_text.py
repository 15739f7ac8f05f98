"""Tokenizers, and a model to go with them, small enough to write for each test."""

import json

import numpy as np
import safetensors.numpy

BOS, EOS, FIRST_BYTE = 0, 1, 2
VOCABULARY = 264  # A few more than the byte-level tokenizer has, as in real models.
CONTEXT = 128
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[bot]{% endif %}"
)


def byte_ids(data):
    return [FIRST_BYTE + byte for byte in data]


def write_byte_level_tokenizer(folder, **config):
    """GPT-2's kind, with one token for each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    pieces = [chr(byte if byte in printable else next(spare)) for byte in range(256)]
    stage = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True)
    _write_tokenizer(folder, pieces, config, pre_tokenizer=stage, decoder=stage)


def write_byte_fallback_tokenizer(folder, **config):
    """Llama 2's kind: a few pieces, bytes for the rest, and a leading space that is dropped."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "▁a", "b", "é"]
    decoders = [
        dict(type="Replace", pattern={"String": "▁"}, content=" "),
        dict(type="ByteFallback"),
        dict(type="Fuse"),
        dict(type="Strip", content=" ", start=1, stop=0),
    ]
    decoder = dict(type="Sequence", decoders=decoders)
    _write_tokenizer(folder, pieces, config, byte_fallback=True, decoder=decoder)


def write_word_tokenizer(folder, pieces, decoder, **config):
    """`pieces` get the ids from `FIRST_BYTE`. Text is encoded a character at a time."""
    _write_tokenizer(folder, pieces, config, decoder=decoder)


def _write_tokenizer(folder, pieces, config, byte_fallback=False, **stages):
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    vocabulary = {piece: token for token, piece in enumerate(["<s>", "</s>", *pieces])}
    with_bos = [{"SpecialToken": dict(id="<s>", type_id=0)}, {"Sequence": dict(id="A", type_id=0)}]
    tokenizer = dict(
        version="1.0",
        # Left over from training, as in some published files.
        truncation=dict(direction="Right", max_length=4, strategy="LongestFirst", stride=0),
        added_tokens=[dict(id=BOS, content="<s>", **flags), dict(id=EOS, content="</s>", **flags)],
        post_processor=dict(
            type="TemplateProcessing",
            single=with_bos,
            pair=[*with_bos, {"Sequence": dict(id="B", type_id=0)}],
            special_tokens={"<s>": dict(id="<s>", ids=[BOS], tokens=["<s>"])},
        ),
        model=dict(type="BPE", vocab=vocabulary, merges=[], byte_fallback=byte_fallback),
        **stages,
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = dict(bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE) | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_model(folder, width=32, vocabulary=VOCABULARY, context=CONTEXT):
    """A one-layer Llama with random weights, which writes random bytes."""
    config = dict(
        architectures=["LlamaForCausalLM"],
        model_type="llama",
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
        vocab_size=vocabulary,
        max_position_embeddings=context,
        eos_token_id=EOS,
        tie_word_embeddings=False,
        torch_dtype="float32",
    )
    (folder / "config.json").write_text(json.dumps(config))
    random = np.random.default_rng(0)
    projections = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    weights = {
        "model.embed_tokens": random.normal(size=(vocabulary, width)),
        "lm_head": random.normal(size=(vocabulary, width)),
        **{f"model.layers.0.{p}_proj": random.normal(0, 0.2, (width, width)) for p in projections},
        **{f"model.{norm}": np.ones(width) for norm in norms},
    }
    weights["lm_head"][EOS] = 0  # Never the best, so answers run to their budget.
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
