import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest

from specjax import models
from specjax._checkpoint.config import Config
from specjax._checkpoint.families import read_config
from specjax._checkpoint.files import Checkpoint
from specjax._nn.rope import Rope

GOLDEN = Path(__file__).parent / "golden"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture
def read(tmp_path):
    def read(model_type="llama", generation=None, **keys):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **keys}))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return read_config(Checkpoint(tmp_path))

    return read


def test_reads_every_field():
    config = read_config(Checkpoint(GOLDEN / "llama_tied_bf16"))
    assert config == Config(
        vocab_size=101,
        hidden_size=60,
        intermediate_size=75,
        layers=3,
        heads=6,
        kv_heads=2,
        head_dim=10,
        norm_eps=1e-2,
        max_context=256,
        tied=True,
        qkv_bias=False,
        output_bias=False,
        mlp_bias=False,
        qk_norm=False,
        rope=config.rope,
        eos_token_ids=(2,),
    )
    assert config.rope == Rope(pytest.approx((1, 1e-1, 1e-2, 1e-3, 1e-4)))
    assert hash(config) == hash(dataclasses.replace(config))


@pytest.mark.parametrize("folder", sorted(GOLDEN.iterdir()), ids=lambda folder: folder.name)
def test_agrees_with_what_transformers_built(folder):
    checkpoint = Checkpoint(folder)
    config = read_config(checkpoint)
    expected = np.load(folder / "expected.npz")
    assert config.rope.inv_freq == tuple(expected["rope_frequencies"].tolist())
    if "window_frequencies" in expected:
        # PyTorch's float32 power is not always the nearest one.
        np.testing.assert_allclose(
            config.window_rope.inv_freq, expected["window_frequencies"], 2e-7
        )

    stored = [name for name in checkpoint.tensor_names if "vision" not in name]
    names = {re.sub(r"^(.*layers\.0|language_model)\.", "", name): name for name in stored}
    assert config.qkv_bias == ("self_attn.q_proj.bias" in names)
    assert config.output_bias == ("self_attn.o_proj.bias" in names)
    assert config.mlp_bias == ("mlp.up_proj.bias" in names)
    assert config.qk_norm == ("self_attn.q_norm.weight" in names)
    assert config.tied == ("lm_head.weight" not in names)
    shape = (config.kv_heads * config.head_dim, config.hidden_size)
    assert checkpoint.tensor(names["self_attn.k_proj.weight"], shape).shape == shape


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", (32000, 11008, 64, 64, 2048, (2,))),
        ("qwen2", (151936, 22016, 32, 64, 32768, ())),
        ("qwen3", (151936, 22016, 32, 128, 32768, ())),
        ("mistral", (32000, 14336, 8, 64, 131072, (2,))),
        ("smollm3", (128256, 11008, 4, 32, 32768, (128001,))),
        ("ministral3", (131072, 14336, 8, 128, 262144, (2,))),
        ("gemma3_text", (262208, 9216, 4, 256, 131072, (1,))),
    ],
)
def test_absent_keys_take_the_defaults_of_their_family(read, family, expected):
    config = read(family, num_attention_heads=64)
    fields = "vocab_size intermediate_size kv_heads head_dim max_context eos_token_ids"
    assert tuple(getattr(config, field) for field in fields.split()) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"model_type": "mistral"}, (4096,) * 7),
        ({"model_type": "mistral", "sliding_window": None}, ()),
        ({"model_type": "mistral", "sliding_window": 2**40}, (131072,) * 7),
        ({"model_type": "gemma3_text"}, (4096,) * 5 + (None, 4096)),
        (
            {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 5},
            (None,) * 5 + (4096,) * 2,
        ),
    ],
    ids=str,
)
def test_which_layers_have_a_window(read, keys, expected):
    assert read(num_hidden_layers=7, **keys).windows == expected


def test_the_outer_config_of_a_vision_model_decides_eos(read):
    text = {"sliding_window": 1024, "eos_token_id": 5}
    whole = {"eos_token_id": [1, 106]}
    assert read("gemma3", text_config=text, **whole) == read("gemma3_text", **text | whole)


def test_null_sizes_are_derived(read):
    config = read("qwen2", num_attention_heads=64, num_key_value_heads=None, head_dim=None)
    assert (config.kv_heads, config.head_dim) == (64, 64)


def test_qwen_ignores_the_bias_keys_that_transformers_ignores(read):
    qwen2 = read("qwen2", attention_bias=True, mlp_bias=True)
    assert (qwen2.qkv_bias, qwen2.output_bias, qwen2.mlp_bias) == (True, False, False)
    assert read("qwen2", attention_bias=False).qkv_bias
    assert not read("qwen3", mlp_bias=True).mlp_bias


def test_yarn_as_qwens_model_cards_give_it(read):
    """The frequencies are transformers 5.27's, for pairs that are kept, blended and slowed."""
    config = read("qwen3", rope_scaling=YARN, rope_theta=1e6, max_position_embeddings=40960)
    assert config.max_context == 131072
    assert config.rope.attention_factor == pytest.approx(1.138629436)
    assert config.rope.inv_freq[20:50:10] == pytest.approx(
        (1.3335215e-2, 1.064361e-3, 4.4456985e-5)
    )


def test_both_layouts_read_alike(read):
    new = read(rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    assert new == read(rope_scaling=LLAMA3, rope_theta=5e5)
    assert new == read(rope_parameters=LLAMA3 | {"rope_theta": 5e5}, rope_theta=7)
    assert new != read(rope_theta=5e5)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (None, (7,)),
        ({}, (7,)),
        ({"eos_token_id": 0}, (0,)),
        ({"eos_token_id": []}, ()),
        ({"eos_token_id": [9, 4, 9, -1, 32000]}, (9, 4)),
    ],
)
def test_generation_config_decides_eos(read, generation, expected):
    assert read(generation=generation, eos_token_id=7).eos_token_ids == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"architectures": ["LLaMAForCausalLM"]},
        {"pretraining_tp": 2, "attention_dropout": 0.1, "hidden_act": "swish"},
        {"rope_scaling": None, "quantization_config": None, "partial_rotary_factor": 1.0},
        {"sliding_window": 2048},
        {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 32},
        {"model_type": "qwen3", "use_sliding_window": True, "layer_types": ["full_attention"] * 32},
    ],
    ids=str,
)
def test_options_without_effect_are_accepted(read, keys):
    assert read(**keys) == read(keys.get("model_type", "llama"))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "gemma2"}, "model_type='gemma2'"),
        ({"model_type": "mixtral"}, "model_type='mixtral'"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "per_tok=8 must be at most num_experts=4"),
        ({"model_type": "qwen3_moe", "num_experts": 10**9}, "num_experts must be at most"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": "0"}, "mlp_only_layers must be a list"),
        ({"model_type": "qwen3_5_moe_text", "norm_topk_prob": False}, "norm_topk_prob=False"),
        ({"model_type": "granitemoe", "attention_bias": True}, "attention_bias=True"),
        ({"model_type": None}, "model_type=None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"is_causal": False}, "is_causal=False"),
        ({"num_local_experts": 8}, "num_local_experts=8"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config (awq)"),
        ({"quantization": {"bits": 4}}, "quantization is not"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor must be"),
        ({"rope_scaling": YARN | {"attn_factor": 2}}, "attn_factor=2"),
        ({"rope_scaling": YARN | {"beta_fast": -1}}, "beta_fast must be"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta must exceed 1"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "each of 36 layers"),
        ({"model_type": "smollm3", "sliding_window": 8, "use_sliding_window": True}, "window=8"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters="),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"sliding_window": 512}, "sliding_window=512"),
        ({"attention_chunk_size": 512}, "attention_chunk_size=512"),
        ({"layer_types": ["sliding_attention"] * 32}, "'sliding_attention'"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"]}, "'linear_attention'"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "each of 32 layers"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 32}, "use_sliding_window"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window must be"),
        ({"model_type": "gemma3_text", "hidden_activation": "gelu"}, "hidden_activation='gelu'"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "softcapping=30.0"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5}}, "rope_parameters="),
        ({"model_type": "gemma3"}, "text_config must be"),
        ({"model_type": "gemma3", "text_config": {}, "quantization": {"bits": 4}}, "quantization"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ({"hidden_size": "960"}, "hidden_size must be an integer"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be an integer of at least 1"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be at most 4,096"),
        ({"model_type": "gemma3_text", "num_hidden_layers": 10**9}, "layers must be at most"),
        ({"model_type": "qwen3_5_text", "linear_key_head_dim": 10**9}, "dim must be at most"),
        ({"vocab_size": 10**12}, "vocab_size must be at most"),
        ({"head_dim": 10**9}, "head_dim must be at most"),
        ({"num_key_value_heads": 5}, "num_key_value_heads=5 must divide"),
        ({"head_dim": 7}, "head_dim must be even"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
        ({"rope_theta": -1}, "rope_theta must be"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor must be"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "must exceed low_freq_factor"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_by_name(read, tmp_path, keys, named):
    with pytest.raises(ValueError, match=f"^cannot load {tmp_path}: .*{re.escape(named)}"):
        read(**keys)


def test_folder_without_a_config(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        read_config(Checkpoint(tmp_path))


def test_a_config_is_refused_before_any_weights_are_fetched(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    with pytest.raises(ValueError, match="model_type='mixtral'"):
        models.from_pretrained(tmp_path)
