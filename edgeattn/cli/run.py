import sys
from dataclasses import asdict
from typing import Any

import click

from edgeattn.cli import _model, _options
from edgeattn.cli._output import note, say_json
from edgeattn.errors import BadInput


@click.command("run")
@click.argument("name", metavar="MODEL")
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@click.option(
    "-f", "--file", metavar="PATH", help="Read the prompt from a file, after PROMPT if there is one."
)
@click.option("--raw", is_flag=True, help="Continue the prompt as it stands, without the chat template.")
@_model.options
@_options.as_json
def command(
    name: str,
    words: tuple[str, ...],
    file: str | None,
    raw: bool,
    system: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Stream a model's answer to a prompt.

    MODEL is a hub name, a folder or an .onnx file. Without PROMPT or --file, or with -, stdin is read.
    """
    if raw and system is not None:
        raise BadInput("--system needs the chat template, which --raw leaves out: drop one of them")
    text = _prompt(" ".join(words), file if words or file else "-", raw)
    prompt = (
        text if system is None else [{"role": "system", "content": system}, {"role": "user", "content": text}]
    )

    with _model.loaded(name, flags) as (model, options):
        answer = model.generate(prompt, raw=raw, **options)
        if not as_json:
            _model.stream(answer)
        else:
            text, stats = "".join(answer), answer.stats
            rates = {"prefill_rate": stats.prefill_rate, "decode_rate": stats.decode_rate}
            report = model.report
            where = {
                "backend": report.backend,
                "whole_model": report.whole_model,
                "on_device": report.on_device,
                "cache_nbytes": model.cache_nbytes,
            }
            said = {"text": text, "reasoning": answer.reasoning, "tokens": answer.tokens}
            say_json(said | asdict(stats) | rates | where)
        note(_model.figures(model, answer.stats))


def _prompt(argument: str, file: str | None, raw: bool) -> str:
    from edgeattn.files import as_path
    from edgeattn.text.reading import read_stream, read_text

    if argument == "-":
        argument, file = "", file or "-"
    read = ""
    if file == "-":
        if sys.stdin is not None and not sys.stdin.isatty():
            read = read_stream(sys.stdin.buffer, "stdin")
    elif file is not None:
        read = read_text(as_path(file))
    if file is not None and argument and not read.strip():
        raise BadInput(f"{'stdin' if file == '-' else file} is empty: fill it, or leave --file out")
    # The line end that editors and `echo` add is no part of the text.
    text = "\n\n".join(filter(None, (argument, read.removesuffix("\n") if raw else read.rstrip("\n"))))
    if not text.strip():
        raise BadInput("the prompt is empty: give it as an argument, with --file, or on stdin")
    return text
