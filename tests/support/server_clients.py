"""A tiny model to serve, and clients for a server on loopback."""

import http.client
import json
import time

import openai
from support import tiny_text, tool_cases

CONTEXT, ROWS, MAX_REQUESTS, KEY = 512, 3, 12, "secret"
# The pool holds one whole context and no more.
FLAGS = ["--served-model-name", "tiny", "--drafter", "lookup", "--pages", str(CONTEXT // 16)]
FLAGS += ["--rows", str(ROWS), "--max-requests", str(MAX_REQUESTS)]


def write_served_model(folder):
    tiny_text.write_model(folder, context=CONTEXT)
    return tool_cases.write_tokenizer(folder, "hermes")


def connect(port, key=KEY):
    """It uses no proxy, and never tries again."""
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def send(port, path, body=None, **headers):
    """The connection, from which the response can be read, or which can be closed first."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | headers
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def receive(connection):
    try:
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
