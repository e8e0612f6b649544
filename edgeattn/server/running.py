"""The socket, and uvicorn on it."""

import socket
from collections.abc import Mapping
from typing import NamedTuple

import uvicorn

from edgeattn.errors import BadInput
from edgeattn.server.access import Access
from edgeattn.server.gate import Gate
from edgeattn.server.routes import Api
from edgeattn.text.embedder import Embedder
from edgeattn.text.model import Model

_GRACE_SECONDS = 5  # for a client that has stopped reading


class Entrance(NamedTuple):
    socket: socket.socket
    access: Access

    @property
    def url(self) -> str:
        address, port = self.socket.getsockname()[:2]
        return f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"


def listen(host: str, port: int, key: str | None) -> Entrance:
    """Before the models load, so that a mistake shows at once. Early clients wait."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        access = Access(str(address[0]), key)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot listen on {host!r}, port {port} ({error}): change --host or --port") from None
    # Connections inherit it. asyncio sets it only on sockets that name their protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Entrance(listener, access)


class Server(uvicorn.Server):
    def __init__(self, models: Mapping[str, Model | Embedder], entrance: Entrance) -> None:
        self._gate, self._entrance = Gate(Api(models), entrance.access), entrance
        config = uvicorn.Config(
            self._gate,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="critical",  # the gate reports our faults, and a client's are no news
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    def serve_forever(self) -> None:
        """Until Ctrl-C, SIGTERM or `should_exit`."""
        self.run([self._entrance.socket])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gate.cancel_all()
        await super().shutdown(sockets)
