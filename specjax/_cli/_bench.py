"""`specjax bench`: times speculative against plain decoding, prompt by prompt."""

import argparse
import dataclasses
import json

from specjax._cli import _inputs, _prompts, _report, _terminal

_VERSION = 1  # of what --json prints


def run(arguments: argparse.Namespace) -> None:
    options = _inputs.sampling_in_effect(_inputs.read_sampling_options(arguments))
    _inputs.check_sampling(arguments, options.get("temperature", 0))
    prompts = _prompts.read_prompts(arguments.file)
    if arguments.drafter == "none" and (arguments.nodes or arguments.fixed or arguments.fresh):
        raise ValueError("--nodes, --fixed and --fresh need a drafter")
    _inputs.check_drafter_name(arguments.drafter)
    encode = _inputs.PromptEncoder(arguments.model, revision=arguments.revision)
    encoded = []
    for prompt in prompts:
        try:
            encoded.append(encode(prompt.text))
        except ValueError as error:
            raise ValueError(f"{arguments.file}, line {prompt.line}: {error}") from None

    from specjax._cli import _costs, _decoder, _loading
    from specjax.text._generate import find_eos

    target = _loading.load_target(arguments)
    encode.announce()
    eos = find_eos(target, encode.tokenizer, encode.is_chat(prompts[0].text))
    setup = _costs.setup(arguments.model, target)
    cost = None if arguments.fixed else _costs.load(setup)
    sampling, seed = _loading.load_sampling(options), arguments.seed or 0
    greedy = _decoder.Decoder(target, None, arguments.max_new_tokens, eos_token_ids=eos)
    plain = dataclasses.replace(greedy, sampling=sampling)
    speculative = dataclasses.replace(
        plain,
        drafter=_loading.load_drafter(
            arguments.drafter, target, arguments.model, arguments.nodes, arguments.revision
        ),
        cost=cost,
        adaptive=not arguments.fixed,
        carry=not arguments.fresh,
    )
    decoders = [("plain", plain), ("speculative", speculative)]
    if sampling is not None:
        decoders.append(("greedy", greedy))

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
            setup |= options | {"seed": seed}
        setup |= {flag: getattr(arguments, flag) for flag in flags} | {"tuned": cost is not None}
        record = {"version": _VERSION, "setup": setup, **_report.record(trials)}
        _terminal.write(json.dumps(record, indent=2) + "\n")
    else:
        _terminal.write(_report.table(trials))
