from specjax._cli import _report
from specjax._cli._prompts import Prompt
from specjax._cli._run import Difference, Run


def trial(category, new_tokens, rounds, seconds, difference=None):
    tokens = [7] * new_tokens
    plain = Run(100, tokens, new_tokens - 1, 0.5, 3 * seconds, "EOS")
    speculative = Run(100, tokens, rounds, 0.25, seconds, "EOS")
    return _report.Trial(Prompt("", category, 4), plain, speculative, difference)


def test_speeds_are_total_over_total_without_the_first_token():
    total = _report.record([trial("a", 11, 4, 1.0), trial("a", 31, 12, 7.0)])["total"]
    assert total["ratio"] == 3.0
    assert total["speculative"] == {
        "decode_tokens_per_second": 5.0,
        "prefill_tokens_per_second": 400.0,
        "tokens_per_round": 2.5,
        "seconds": 8.5,
    }


def test_an_answer_of_one_token_has_no_decoding_speed():
    assert _report.table([trial("a", 1, 0, 0.001)]).splitlines()[3].split()[1:5] == ["-"] * 4


def test_plain_sampling_is_set_against_plain_greedy():
    sampled = trial("a", 11, 4, 1.0)._replace(greedy=Run(100, [7] * 21, 20, 0.5, 3.0, "EOS"))
    assert _report.table([sampled]).endswith("ran at 0.50x plain greedy's 6.7 tok/s.\n")


def test_a_difference_is_plain_to_see():
    trials = [trial("a", 5, 2, 1.0), trial("b", 5, 2, 1.0, Difference(3, 7, 8, 0.5))]
    endings = [line.split()[-2:] for line in _report.table(trials).splitlines()]
    assert (endings[3], endings[4], endings[6]) == (["yes", "1/1"], ["NO", "0/1"], ["NO", "1/2"])
    assert [entry["line"] for entry in _report.record(trials)["differences"]] == [4]


def test_categories_are_shown_as_written_and_cannot_drive_a_terminal():
    table = _report.table([trial("[/b] :smile: {0}\x1b[2J\n", 5, 2, 1.0)])
    assert table.splitlines()[3].startswith(r"[/b] :smile: {0}\x1b[2J  ")
