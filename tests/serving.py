"""The server on a thread of this process, and ways to ask it that the `openai` client does not have."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager

import openai
from openai.types.shared import ErrorObject

from edgeattn.server.running import Server, listen

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"logit_bias": {"2": -100, "4": -100}}
"""The tiny models' stop tokens never come."""


class Served:
    def __init__(self, port, key=None):
        self.port = port
        self.options = {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": key or "none", "max_retries": 0}
        self.options["_strict_response_validation"] = True  # every reply must fit the client's own types
        self.client = openai.OpenAI(**self.options)

    def chat(self, messages=HELLO, **parameters):
        return self.client.chat.completions.create(model="chat", messages=messages, **parameters)

    def ask(self, path="/v1/chat/completions", body=None, headers=None):
        """The status and the JSON. A body makes it a POST."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            content = json.loads(response.read())
        if response.status != 200:
            assert ErrorObject.model_validate(content["error"]).message
        return response.status, content

    def begin(self, body, missing=0):
        """The socket of a chat request that has been sent, but for its last `missing` bytes."""
        data = json.dumps({"model": "chat", "messages": HELLO} | body).encode()
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(head.encode() + data[: len(data) - missing])
        return connection


@contextmanager
def serving(models, key=None):
    entrance = listen("127.0.0.1", 0, key)
    served = Served(entrance.socket.getsockname()[1], key)
    served.server = Server(models, entrance)
    thread = threading.Thread(target=served.server.serve_forever)
    thread.start()
    try:
        with served.client:
            yield served
    finally:
        served.server.should_exit = True
        thread.join()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
