import re
import runpy
from pathlib import Path


def test_the_example_equals_plain_decoding_in_fewer_passes(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/own_loop.py"), run_name="__main__")
    report = re.search(r"plain decoding: (\d+) tokens in (\d+) passes", capsys.readouterr().out)
    assert int(report[2]) < int(report[1])
