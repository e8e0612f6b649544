from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import click

from edgeattn.cli import _model
from edgeattn.cli._output import note
from edgeattn.cli._progress import ProgressBar

if TYPE_CHECKING:
    from edgeattn.text.embedder import Embedder
    from edgeattn.text.model import Model


@click.command("serve")
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs a key.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."
)
@click.option(
    "--api-key", envvar="EDGEATTN_API_KEY", show_envvar=True, metavar="KEY", help="Clients must send it."
)
@_model.loading
def command(names: tuple[str, ...], host: str, port: int, api_key: str | None, **flags: Any) -> None:
    """Serve language and embedding models through OpenAI's API, until Ctrl-C.

    Each MODEL is a hub name, a folder or an .onnx file.
    """
    from edgeattn.server.running import Server, listen

    entrance = listen(host, port, api_key)
    with entrance.socket, ExitStack() as stack:
        models: dict[str, Model | Embedder] = {}
        for name in dict.fromkeys(names):
            models[name] = _load(name, flags)
            stack.callback(models[name].close)
        server = Server(models, entrance)
        with suppress(KeyboardInterrupt):
            note(f"Serving {', '.join(models)} at {entrance.url}")
            server.serve_forever()


def _load(name: str, flags: dict[str, Any]) -> Model | Embedder:
    from edgeattn.text.embedder import is_embedder, load_embedder
    from edgeattn.text.model import load

    with ProgressBar() as bar:
        if is_embedder(name, progress=bar):
            return load_embedder(name, backend=flags["backend"], threads=flags["threads"], progress=bar)
        return load(name, progress=bar, **flags)
