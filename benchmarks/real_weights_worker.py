"""transformers' side of real_weights.py, which runs it in an environment with PyTorch."""

import json
import sys

import numpy as np
import torch
import transformers


def widen_while_running(module: torch.nn.Module, stored: torch.dtype) -> None:
    """It computes in float32, and only one module's weights take that much memory at a time."""

    def widen(*_: object) -> None:
        module.float()

    def narrow(*_: object) -> None:
        module.to(stored)

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(narrow)


def main() -> None:
    job = json.load(sys.stdin)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    chat = tokenizer.apply_chat_template(job["chat"], add_generation_prompt=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"], dtype="auto", attn_implementation="eager", experts_implementation="eager"
    )
    body, stored = model.model, model.dtype
    for module in body.embed_tokens, *body.layers, body.norm, model.lm_head:
        widen_while_running(module, stored)
    with torch.no_grad():
        logits = [model(torch.tensor([text]), use_cache=False).logits[0] for text in job["texts"]]
    np.save(sys.argv[1], torch.cat(logits).numpy())
    print(json.dumps([chat, tokenizer.encode(job["raw"])]))


if __name__ == "__main__":
    main()
