"""`specjax bench`: times speculative against plain decoding, prompt by prompt."""

import argparse
import json

from specjax._cli import _inputs, _prompts, _report, _terminal


def run(arguments: argparse.Namespace) -> None:
    prompts = _prompts.read_prompts(arguments.file)
    if arguments.drafter == "none" and (arguments.nodes or arguments.fixed or arguments.fresh):
        raise ValueError("--nodes, --fixed and --fresh need a drafter")
    _inputs.check_drafter(arguments.drafter)
    encode = _inputs.PromptEncoder(arguments.model)
    encoded = []
    for prompt in prompts:
        try:
            encoded.append(encode(prompt.text))
        except ValueError as error:
            raise ValueError(f"{arguments.file}, line {prompt.line}: {error}") from None

    from specjax._cli import _costs, _decoder, _loading

    target = _loading.load_model(arguments.model)
    setup = _costs.setup(arguments.model, target)
    cost = None if arguments.fixed else _costs.load(setup, target)
    plain = _decoder.Decoder(target, None, arguments.max_new_tokens)
    speculative = _decoder.Decoder(
        target,
        _loading.load_drafter(arguments.drafter, arguments.nodes),
        arguments.max_new_tokens,
        cost,
        adaptive=not arguments.fixed,
        carry=not arguments.fresh,
    )

    trials = []
    for index, (prompt, tokens) in enumerate(zip(prompts, encoded, strict=True)):
        _terminal.progress(f"Prompt {index + 1} of {len(prompts)}: {prompt.category}")
        # A machine's speed drifts, so the two take turns to go first.
        if index % 2:
            candidate, baseline = speculative.measure(tokens), plain.measure(tokens)
        else:
            baseline, candidate = plain.measure(tokens), speculative.measure(tokens)
        difference = plain.first_difference(tokens, baseline, candidate)
        trials.append(_report.Trial(prompt, baseline, candidate, difference))

    for trial in trials:
        if trial.difference:
            _terminal.note(
                f"specjax: warning: line {trial.prompt.line}: the outputs DIFFER from token"
                f" {trial.difference.offset + 1}; logit gap {trial.difference.logit_gap:.3g}"
            )
    if arguments.json:
        flags = ("drafter", "nodes", "max_new_tokens", "fresh", "fixed")
        setup |= {flag: getattr(arguments, flag) for flag in flags} | {"tuned": cost is not None}
        _terminal.write(json.dumps({"setup": setup, **_report.record(trials)}, indent=2) + "\n")
    else:
        _terminal.write(_report.table(trials))
