"""The server beside the Python API: one client, eight, a schema, a long prompt's arrival, and a soak.

    python benchmarks/server.py [--model NAME] [--embedder NAME] [--only speed|soak]

The clients are plain sockets, since they share the machine's cores with the server.
"""

import argparse
import http.client
import json
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count, pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from timing import interleaved, print_header, print_row, print_setting

import edgeattn

TOKENS = 128
WORDS = " ".join(topics.values()).split()
THINGS = ("cats", "ships", "rain", "bees", "kings", "maps", "owls", "salt")
STORIES = [f"Write a long story about {each}." for each in THINGS]
LONG_TEXT = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
_fresh = count()


class ServerProcess(NamedTuple):
    port: int
    pid: int
    model: str

    @contextmanager
    def post(self, path: str, body: dict[str, Any]) -> Iterator[http.client.HTTPConnection]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", f"/v1/{path}", json.dumps({"model": self.model} | body))
            yield connection

    def stream(self, prompt: str, **parameters: Any) -> Iterator[str]:
        with self.post("chat/completions", chat(prompt) | {"stream": True} | parameters) as connection:
            for line in connection.getresponse():
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]["delta"].get("content", "")

    def resident_mib(self) -> int:
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) // 1024


def chat(prompt: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": TOKENS}


def passage(words: int) -> str:
    """No two start alike, so none is in the cache."""
    start = next(_fresh) * 997 % (len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


@contextmanager
def served(model: str, *arguments: str) -> Iterator[ServerProcess]:
    command = [sys.executable, "-m", "edgeattn", "serve", model, "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r":(\d+)/v1$", line)))
            yield ServerProcess(int(port), process.pid, model)
        finally:
            process.send_signal(signal.SIGINT)


def speed(name: str) -> None:
    with edgeattn.load(name) as model, served(name) as server, ThreadPoolExecutor(8) as pool:
        endless = {"logit_bias": dict.fromkeys(model._prompts.files.stop_tokens(raw=False), -100)}

        def python(prompt: str, **options: Any) -> str:
            return "".join(model.generate(prompt, max_tokens=TOKENS, **endless, **options))

        def client(prompt: str) -> str:
            return "".join(server.stream(prompt, **endless))

        times = interleaved(
            {
                "python": lambda: python(STORIES[0]),
                "one": lambda: client(STORIES[0]),
                "eight": lambda: list(pool.map(client, STORIES)),
            },
            rounds=9,
        )
        same = sum(a == b for a, b in zip(pool.map(client, STORIES), map(python, STORIES), strict=True))

        def rate(**options: Any) -> float:
            """Without speculation, whose gain depends on the text."""
            list(
                answer := model.generate(STORIES[0], max_tokens=TOKENS, speculate=False, **endless, **options)
            )
            return answer.stats.decode_rate

        rate(json_schema=LONG_TEXT)
        with_schema = statistics.median(rate(json_schema=LONG_TEXT) / rate() for _ in range(9))

        stamps, stream = [], server.stream(STORIES[0], **endless, max_tokens=2000)
        next(stream)
        newcomer = pool.submit(lambda: list(server.stream(passage(2500), max_tokens=1)))
        while not newcomer.done():
            stamps.append(time.perf_counter())
            next(stream)
        stream.close()
        list(answer := model.generate(passage(2500), max_tokens=1))
        stats, size = answer.stats, model._scheduler.failover.decoder.prefill_size

    print_header(["Question", "Result"])
    print_row(["One client's tokens a second", f"{TOKENS / times['one'].seconds:.0f}"])
    print_row(["One client, to the Python API", f"{times['python'].over(times['one']):.2f}x"])
    print_row(["Eight clients in all, to one", f"{8 * times['one'].over(times['eight']):.2f}x"])
    print_row(["Of the eight, answers that are the same as alone", same])
    print_row(["Decode under a schema, to without", f"{with_schema:.2f}x"])
    pause = max(after - before for before, after in pairwise(stamps))
    print_row([f"A stream's longest pause while {stats.prompt_tokens} tokens arrive", f"{pause:.2f} s"])
    print_row(
        [
            f"Their mean slice of {size} tokens; all",
            f"{size / stats.prefill_rate:.2f} s; {stats.prefill_seconds:.1f} s",
        ]
    )


def soak(name: str, embedder: str, requests: int) -> None:
    tool = {"type": "function", "function": {"name": "tell", "parameters": LONG_TEXT}}
    extras = [
        {},
        {"stream": True},
        {"logprobs": True, "temperature": 1},
        {"tools": [tool], "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": LONG_TEXT}}},
    ]

    def ask(number: int) -> str:
        rng = random.Random(number)
        text, short = passage(rng.choice([4, 10, 40])), {"max_tokens": rng.randint(1, 24)}
        path, body = rng.choice(
            [
                ("embeddings", {"model": embedder, "input": [text] * 2, "truncate": True}),
                ("completions", {"prompt": text} | short),
            ]
            + [("chat/completions", chat(text) | short | extra) for extra in extras]
        )
        with server.post(path, body) as connection:
            if number % 10 == 9:
                time.sleep(rng.random())
                return "cut off"
            response = connection.getresponse()
            content = response.read()
        if number % (requests // 10) == 0:
            resident.append(server.resident_mib())
        is_whole = response.status == 200 and (not body.get("stream") or content.endswith(b"[DONE]\n\n"))
        return "answered" if is_whole else f"failed: {content[-200:]!r}"

    resident: list[int] = []
    with served(name, embedder, "--budget", "24MB") as server, ThreadPoolExecutor(32) as pool:
        outcomes = Counter(pool.map(ask, range(requests)))
        resident.append(server.resident_mib())
    print(f"\n{dict(outcomes)}\nResident MiB after each tenth: {resident}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--only", choices=["speed", "soak"])
    arguments = parser.parse_args()
    print_setting()
    if arguments.only != "soak":
        speed(arguments.model)
    if arguments.only != "speed":
        soak(arguments.model, arguments.embedder, arguments.requests)
