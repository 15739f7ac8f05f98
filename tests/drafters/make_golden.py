"""Writes the tiny random heads in golden/, with what their reference implementations draft.

The tests need none of this. Install PyTorch and transformers 5, then:

    pip install --no-deps specforge==0.2.0 speculators==0.9.0 dflash==0.1.0
    pip install pydantic-settings loguru openai datasets psutil aiohttp protobuf hs-connectors
    TORCHDYNAMO_DISABLE=1 python tests/drafters/make_golden.py [CASE ...]

Each head's folder gets an expected.npz with `tokens` [2, T + 1] and float32 `logits`
[2, T - DEPTH, DEPTH, V]. Entry [t, k] is the head's guess at token t + 2 + k when it knows the
target's states up to t and its earlier drafts were right; -inf for a token that it lacks. The
states are taken from golden/llama, each the way that the head's own library takes them.
"""

import collections
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers
from dflash.model import DFlashDraftModel, extract_context_feature
from specforge.modeling.draft import llama3_eagle
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashSpeculatorConfig
from speculators.models.dflash import core as speculators_dflash_core
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.mtp.model_definitions import Qwen35MoeMTPLayer, Qwen35MTPLayer
from speculators.models.utils import resolve_target_layer_ids
from speculators.proposals.greedy import GreedyTokenProposalConfig

GOLDEN = Path(__file__).parent / "golden"
VOCAB, HIDDEN, LAYERS, STATES, DEPTH = 40, 16, 8, 22, 4
PLACES = STATES - DEPTH
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-3,
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}


def randomized(model, norms=(0.5, 1.5)):
    """Freshly made norms are all alike and attention is flat, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.uniform_(*(norms if "norm" in name else (-0.5, 0.5)))
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    return model.eval()


def reduce_vocabulary(head, size):
    """It keeps the even ids, which the texts are made of."""
    odd = 2 * torch.randperm(VOCAB // 2)[: size - VOCAB // 2] + 1
    ids = torch.cat([torch.arange(0, VOCAB, 2), odd]).sort().values
    head.d2t.copy_(ids - torch.arange(size))
    head.t2d.copy_(torch.isin(torch.arange(VOCAB), ids))
    return ids


def widened(logits, ids):
    return torch.full((*logits.shape[:-1], VOCAB), -torch.inf).index_copy(-1, ids, logits)


def specforge(folder, target, tokens, *, size, layers=None, own_embedding=False, **options):
    if layers is not None:
        options["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": layers}
    config = transformers.LlamaConfig(
        **SIZES | ROPE | options, num_hidden_layers=1, draft_vocab_size=size
    )
    head = randomized(llama3_eagle.LlamaForCausalLMEagle3(config))
    ids, weights = reduce_vocabulary(head, size), head.state_dict()
    if not own_embedding:
        head.embed_tokens = target.model.embed_tokens
        del weights["embed_tokens.weight"]
    head.save_pretrained(folder, state_dict=weights)

    outputs = []
    hooks = [
        target.model.layers[i].register_forward_hook(lambda _, __, out: outputs.append(out))
        for i in layers or (1, LAYERS // 2 - 1, LAYERS - 4)
    ]
    target(tokens[:, :PLACES])
    for hook in hooks:
        hook.remove()
    states = head.project_hidden_states(torch.cat(outputs, -1))
    everything = torch.ones(len(tokens), PLACES, dtype=torch.bool)
    mask = llama3_eagle.prepare_decoder_attention_mask(everything, everything.shape, states, 0)
    cache, logits = [[], []], []
    for step in range(DEPTH):
        embedded = head.embed_input_ids(tokens[:, 1 + step :][:, :PLACES])
        states = head.backbone(embedded, states, cache, mask, torch.arange(PLACES)[None])
        logits.append(head.compute_logits(states))
    return widened(torch.stack(logits, 2), ids)


def verifier_and_method(algorithm):
    return SpeculatorsConfig(
        algorithm=algorithm,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path="llama", architectures=["LlamaForCausalLM"]),
    )


def speculators(folder, target, tokens, *, size, layer, taps=None, **options):
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=size,
        eagle_aux_hidden_state_layer_ids=taps,
        speculators_config=verifier_and_method("eagle3"),
        **options,
    )
    config.transformer_layer_config._attn_implementation = "eager"
    head = randomized(Eagle3DraftModel(config))
    ids = reduce_vocabulary(head, size) if size < VOCAB else torch.arange(VOCAB)
    head.save_pretrained(folder)
    for code in folder.glob("*.py"):
        code.unlink()

    states = target(tokens[:, :-1], output_hidden_states=True).hidden_states
    taps = resolve_target_layer_ids(taps, str(GOLDEN / "llama"))
    features, logits = torch.cat([states[tap] for tap in taps], -1), []
    head.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0, :PLACES]))
    for row in range(len(tokens)):
        document = torch.zeros(1, STATES, dtype=torch.long)
        head(features[None, row], tokens[None, row, 1:], document, ttt_steps=DEPTH)
    return widened(torch.stack(logits).unflatten(0, (-1, DEPTH)).transpose(1, 2), ids)


def dflash(folder, target, tokens, *, extras, **options):
    config = transformers.Qwen3Config(
        **SIZES | ROPE | options,
        num_hidden_layers=2,
        num_target_layers=LAYERS,
        block_size=DEPTH + 1,
        dflash_config={"mask_token_id": 7} | extras,
    )
    head = randomized(DFlashDraftModel(config))
    head.save_pretrained(folder)

    states = target(tokens, output_hidden_states=True).hidden_states
    features, logits = extract_context_feature(states, head.target_layer_ids), []
    for root in range(1, PLACES + 1):
        block = torch.full((len(tokens), head.block_size), head.mask_token_id)
        block[:, 0] = tokens[:, root]
        filled = head(
            position_ids=torch.arange(root + head.block_size)[None],
            noise_embedding=target.model.embed_tokens(block)
            * extras.get("input_embedding_scale", 1),
            target_hidden=features[:, :root],
        )
        logits.append(head.compute_logits(filled[:, 1:], target.lm_head))
    return torch.stack(logits, 1)


def speculators_dflash(folder, target, tokens, *, size, window, **options):
    layer = transformers.Qwen3Config(
        **SIZES | ROPE,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        use_sliding_window=True,
        sliding_window=window,
    )
    taps, first = [1, 4, 6], int(not options.get("sample_from_anchor"))
    config = DFlashSpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=size,
        block_size=first + DEPTH,
        aux_hidden_state_layer_ids=taps,
        mask_token_id=7,
        speculators_config=verifier_and_method("dflash"),
        **options,
    )
    config.transformer_layer_config._attn_implementation = "eager"
    head = randomized(speculators_dflash_core.DFlashDraftModel(config))
    ids = reduce_vocabulary(head, size) if size < VOCAB else torch.arange(VOCAB)
    head.save_pretrained(folder)
    for code in folder.glob("*.py"):
        code.unlink()
    head.embed_tokens = target.model.embed_tokens
    if size == VOCAB:
        head.lm_head = target.lm_head

    states = target(tokens, output_hidden_states=True).hidden_states
    features, logits = torch.cat([states[tap] for tap in taps], -1), []
    ones = torch.ones(1, STATES + 1, dtype=torch.long)
    every_root = torch.arange(1, PLACES + 1), torch.ones(PLACES, dtype=torch.bool)
    with mock.patch.object(speculators_dflash_core, "select_anchors", return_value=every_root):
        for row in range(len(tokens)):
            inputs = features[None, row], tokens[None, row], ones, states[-1][None, row], ones
            blocks = head._backbone_forward(*inputs, max_anchors=PLACES)[1]
            logits.append(blocks.reshape(PLACES, -1, size)[:, first:])
    return widened(torch.stack(logits), ids)


def mtp(folder, _, tokens, **experts):
    """The head lies in its target's checkpoint. Each draft is one more row of a causal pass."""
    rope = ROPE["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0]}
    config = (transformers.Qwen3_5MoeTextConfig if experts else transformers.Qwen3_5TextConfig)(
        **SIZES | {"head_dim": 8} | experts,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=4,
        linear_value_head_dim=4,
        rope_parameters=rope,
        mtp_num_hidden_layers=1,
    )
    config._attn_implementation = config._experts_implementation = "eager"
    target = randomized(transformers.AutoModelForCausalLM.from_config(config), (-0.5, 0.5))
    head = randomized((Qwen35MoeMTPLayer if experts else Qwen35MTPLayer)(config), (-0.5, 0.5))
    target.save_pretrained(folder)
    names = {
        "input_proj": "fc",
        "final_layernorm": "norm",
        "hidden_layernorm": "pre_fc_norm_hidden",
        "token_layernorm": "pre_fc_norm_embedding",
    }
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name, weight in head.state_dict().items():
        module, rest = name.split(".", 1)
        weights[f"mtp.{names.get(module, f'layers.0.{module}')}.{rest}"] = weight
    weights = {name: weight.clone() for name, weight in weights.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})

    final, logits = target.model(tokens).last_hidden_state, []
    for root in range(1, PLACES + 1):
        states = final[:, :root]
        for rows in range(root, root + DEPTH):
            positions = torch.arange(rows).expand(3, len(tokens), rows)
            last = head(
                states,
                target.model.embed_tokens(tokens[:, 1 : rows + 1]),
                attention_mask=torch.full((rows, rows), -torch.inf).triu(1)[None, None],
                position_embeddings=target.model.rotary_emb(states, positions),
            )[:, -1:]
            logits.append(target.lm_head(last))
            states = torch.cat([states, last], 1)
    return torch.cat(logits, 1).unflatten(1, (PLACES, DEPTH))


CASES = {
    "specforge": (specforge, {"size": 25}),
    "specforge_options": (
        specforge,
        {
            "size": VOCAB,
            "layers": [0, 3, 6],
            "own_embedding": True,
            "hidden_size": 12,
            "target_hidden_size": HIDDEN,
            "fc_norm": True,
            "norm_output": False,
        },
    ),
    "speculators_llama": (
        speculators,
        {
            "size": 30,
            "layer": transformers.LlamaConfig(**SIZES | ROPE, num_hidden_layers=1),
            "norm_before_residual": True,
            "norm_before_fc": True,
        },
    ),
    "speculators_qwen3": (
        speculators,
        {
            "size": VOCAB,
            "layer": transformers.Qwen3Config(**SIZES | ROPE, num_hidden_layers=2),
            "taps": [0, 3, 6, 7],
            "fc_norm": True,
            "norm_output": True,
        },
    ),
    "dflash": (dflash, {"extras": {}}),
    "dflash_options": (
        dflash,
        {
            "extras": {
                "target_layer_ids": [0, 2, 6],
                "input_embedding_scale": 3.0,
                "output_multiplier": 1.5,
                "final_logit_softcapping": 2.0,
            },
            "layer_types": ["sliding_attention", "full_attention"],
            "use_sliding_window": True,
            "sliding_window": 7,
        },
    ),
    "speculators_dflash": (speculators_dflash, {"size": 30, "window": 6}),
    "speculators_dflash_options": (
        speculators_dflash,
        {"size": VOCAB, "window": 2, "sliding_window_non_causal": True, "sample_from_anchor": True},
    ),
    "qwen3_5": (mtp, {}),
    "qwen3_5_moe": (
        mtp,
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 6,
            "shared_expert_intermediate_size": 5,
        },
    ),
}


def pickle_weights():
    """golden/specforge's, as PyTorch saves them. One is a parameter, and one lies in another's."""
    weights = safetensors.torch.load_file(GOLDEN / "specforge" / "model.safetensors")
    weights["norm.weight"] = torch.nn.Parameter(weights["norm.weight"])
    weights["fc.weight"] = torch.cat([-weights["fc.weight"], weights["fc.weight"]])[HIDDEN:]
    torch.save(collections.OrderedDict(weights), GOLDEN / "specforge.bin")


def main():
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | ROPE, num_hidden_layers=LAYERS)
    target = randomized(transformers.LlamaForCausalLM(config))
    target.save_pretrained(GOLDEN / "llama")
    tokens = 2 * torch.randint(VOCAB // 2, (2, STATES + 1))
    for name in sys.argv[1:] or CASES:
        write, options = CASES[name]
        shutil.rmtree(GOLDEN / name, ignore_errors=True)
        torch.manual_seed(1)
        logits = write(GOLDEN / name, target, tokens, **options)
        np.savez(GOLDEN / name / "expected.npz", tokens=tokens.int().numpy(), logits=logits.numpy())
    pickle_weights()


if __name__ == "__main__":
    main()
