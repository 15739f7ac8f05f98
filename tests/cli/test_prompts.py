import pytest

from specjax._cli._prompts import Prompt, read_prompts

CLEAN = '{"prompt": "café\u2028"}\n\n{"turns": ["one", "two"], "category": "qa"}\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_files_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(("\ufeff" + CLEAN + "  \n").replace("\n", newline).encode(encoding))
    assert read_prompts(path) == [Prompt("café\u2028", "uncategorised", 1), Prompt("one", "qa", 3)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "cut', "not JSON"),
        (b'["a"]', "expected one object a line"),
        (b'{"text": "a"}', 'expected a string in "prompt"'),
        (b'{"turns": "a"}', 'expected a string in "prompt"'),
        (b'{"turns": []}', 'expected a string in "prompt"'),
        (b'{"prompt": " "}', "the prompt is empty"),
        (b'{"prompt": "caf\xe9"}', "not valid text; save it as UTF-8"),
    ],
)
def test_a_bad_line_is_reported_by_number(tmp_path, line, message):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'{"prompt": "fine"}\r\n\r\n' + line)
    with pytest.raises(ValueError, match=f"line 3: {message}"):
        read_prompts(path)


def test_a_json_array_gets_one_message(tmp_path):
    (tmp_path / "array").write_text('[\n  {"prompt": "a"},\n  {"prompt": "b"}\n]\n')
    with pytest.raises(ValueError, match="is one JSON array"):
        read_prompts(tmp_path / "array")


def test_a_file_must_have_a_prompt(tmp_path):
    (tmp_path / "blank").write_text("\n")
    with pytest.raises(ValueError, match="has no prompts"):
        read_prompts(tmp_path / "blank")
