"""`specjax bench`: times speculative against plain decoding, prompt by prompt."""

import argparse
import json

from specjax._cli import _inputs, _prompts, _report, _terminal

_VERSION = 1  # of what --json prints


def run(arguments: argparse.Namespace) -> None:
    _inputs.check_sampling(arguments)
    prompts = _prompts.read_prompts(arguments.file)
    if arguments.drafter == "none" and (arguments.nodes or arguments.fixed or arguments.fresh):
        raise ValueError("--nodes, --fixed and --fresh need a drafter")
    _inputs.check_drafter_name(arguments.drafter)
    encode = _inputs.PromptEncoder(arguments.model)
    encoded = []
    for prompt in prompts:
        try:
            encoded.append(encode(prompt.text))
        except ValueError as error:
            raise ValueError(f"{arguments.file}, line {prompt.line}: {error}") from None

    from specjax._cli import _costs, _decoder, _loading

    target = _loading.load_model(arguments.model, arguments.quantize)
    setup = _costs.setup(arguments.model, target)
    cost = None if arguments.fixed else _costs.load(setup, target)
    sampling, seed = _loading.load_sampling(arguments), arguments.seed or 0
    plain = _decoder.Decoder(target, None, arguments.max_new_tokens, sampling=sampling)
    speculative = _decoder.Decoder(
        target,
        _loading.load_drafter(arguments.drafter, target, arguments.model, arguments.nodes),
        arguments.max_new_tokens,
        cost,
        adaptive=not arguments.fixed,
        carry=not arguments.fresh,
        sampling=sampling,
    )
    decoders = [("plain", plain), ("speculative", speculative)]
    if sampling is not None:
        decoders.append(("greedy", _decoder.Decoder(target, None, arguments.max_new_tokens)))

    trials = []
    for index, (prompt, tokens) in enumerate(zip(prompts, encoded, strict=True)):
        _terminal.progress(f"Prompt {index + 1} of {len(prompts)}: {prompt.category}")
        # A machine's speed drifts, so they take turns to go first.
        turn = index % len(decoders)
        # One seed for all prompts would repeat the noise, which would favour Recycle's tables.
        runs = {
            name: decoder.measure(tokens, seed + index)
            for name, decoder in decoders[turn:] + decoders[:turn]
        }
        difference = plain.first_difference(tokens, runs["plain"], runs["speculative"])
        trials.append(_report.Trial(prompt, difference=difference, **runs))

    for trial in trials:
        if trial.difference:
            _terminal.note(
                f"specjax: warning: line {trial.prompt.line}: the outputs DIFFER from token"
                f" {trial.difference.offset + 1}{trial.difference.gap_note}"
            )
    if arguments.json:
        flags = ("drafter", "nodes", "max_new_tokens", "fresh", "fixed")
        if sampling is not None:
            setup |= {flag: getattr(sampling, flag) for flag in ("temperature", "top_k", "top_p")}
            setup["seed"] = seed
        setup |= {flag: getattr(arguments, flag) for flag in flags} | {"tuned": cost is not None}
        record = {"version": _VERSION, "setup": setup, **_report.record(trials)}
        _terminal.write(json.dumps(record, indent=2) + "\n")
    else:
        _terminal.write(_report.table(trials))
