import errno
import json
import os
import re
import signal
import socket
import subprocess
import sys
from unittest import mock

import pytest
from support.server_clients import FLAGS, KEY, receive, send

from specjax._cli import _serve, main


@pytest.mark.long
@pytest.mark.thorough
def test_sigterm_lets_requests_finish_and_no_prompt_is_logged(server, model, tmp_path):
    """With `server`, the programs are in the compilation cache."""
    words = [sys.executable, "-m", "specjax", "serve", "--model", model, "--port", "0", *FLAGS]
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "SPECJAX_API_KEY": KEY}
    with subprocess.Popen(words, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stderr.readline()
            port = int(re.fullmatch(r"Serving tiny at http://127\.0\.0\.1:(\d+)/v1\n", ready)[1])
            assert receive(send(port, "/v1/models", Authorization=""))[0] == 401
            assert receive(send(port, "/v1/chat/completions", {"messages": [{"private": 1}]}))
            body = {"prompt": "private", "max_tokens": 100, "n": 6, "ignore_eos": True}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            connection = send(port, "/v1/completions", body)
            response = connection.getresponse()
            process.terminate()
            *_, last, done, _ = response.read().decode().split("\n\n")
            connection.close()
            log = process.communicate(timeout=120)[1]
        finally:
            process.send_signal(signal.SIGKILL)
    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 600
    assert (done, process.returncode) == ("data: [DONE]", 0)
    assert "and 600 new" in log and "private" not in log


def test_a_second_ctrl_c_is_left_to_end_the_process(ctrl_c):
    http = _serve.new_server(mock.MagicMock(), None)
    http.handle_exit(signal.SIGINT, None)
    assert http.should_exit and signal.getsignal(signal.SIGINT) == signal.SIG_DFL


def test_a_port_in_use_is_reported_before_the_model_loads(capsys):
    with _serve.bind("127.0.0.1", 0) as taken:
        taken.listen()
        assert main(["serve", "--model", "/none", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on port" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("host", "flags", "warns"),
    [("0.0.0.0", [], True), ("0.0.0.0", ["--api-key", "k"], False), ("::1", [], False)],
)
def test_it_warns_if_it_is_open_to_others_with_no_key(monkeypatch, capsys, host, flags, warns):
    bind = mock.MagicMock()  # Nothing listens.
    bind.return_value.__enter__.return_value.getsockname.return_value = host, 8000
    monkeypatch.delenv("SPECJAX_API_KEY", raising=False)
    monkeypatch.setattr(_serve, "bind", bind)
    monkeypatch.setattr(_serve, "start_service", mock.Mock(side_effect=ValueError("no model")))
    assert main(["serve", "--host", host, *flags]) == 1
    assert ("with no --api-key" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key", ""], "the API key is empty"),
        (["--max-context", "513"], "the model has 512"),
        (["--pages", "31"], "--pages must be at least 32"),
    ],
)
def test_bad_flags_are_refused(model, monkeypatch, tmp_path, capsys, flags, message):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("specjax._cli._cache.keep_compiled_programs", lambda: None)
    assert main(["serve", "--model", str(model), "--port", "0", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such timeout")
def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(_serve, "_UNREAD_SECONDS", 0.3)
    with _serve.bind("127.0.0.1", 0) as listener:
        listener.listen()
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as connection:
            connection.settimeout(30)
            with pytest.raises(TimeoutError) as dropped:
                connection.sendall(bytes(64 << 20))
    assert dropped.value.errno == errno.ETIMEDOUT  # the system's timeout, and not this test's
