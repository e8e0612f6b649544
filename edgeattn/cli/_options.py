"""Options that several commands take. Each spells an argument of the Python API, which checks its value."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def words(*choices: str) -> "click.Choice[str]":
    return click.Choice(choices, case_sensitive=False)


kv_types = words("int8", "int4", "float16", "float32")
weight_types = words("int8", "int4", "float16", "float32")


def kv(default: str | None = "int8") -> Callable[[F], F]:
    return click.option(
        "--kv",
        type=kv_types,
        default=default,
        show_default=True,
        help="How the cache holds keys and values.",
    )


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
backend = click.option(
    "--backend", default="auto", show_default=True, metavar="NAME", help="One from `edgeattn devices`."
)
threads = click.option("--threads", type=int, metavar="N", help="CPU threads.  [default: the fast cores]")
budget = click.option("--budget", metavar="SIZE", help="A limit on cache and scratch, such as 200MB.")
weights = click.option(
    "--weights",
    type=weight_types,
    help="What the weights are converted to.  [default: int8; an ONNX model keeps its own]",
)
