"""Who may ask.

Any web page can make its browser send requests to localhost. The browser then names the page in `Origin` or
`Sec-Fetch-Site`. A page can also point its own domain at 127.0.0.1, and then `Host` gives it away.
"""

import re
import secrets
from dataclasses import dataclass, field
from ipaddress import ip_address

from starlette.datastructures import Headers

from edgeattn.errors import BadInput
from edgeattn.server.refusals import Refusal


@dataclass(frozen=True)
class Access:
    address: str
    """The IP address that is listened on."""
    key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.key is not None and not re.fullmatch(r"[!-~]+", self.key):
            raise BadInput("the API key must be ASCII letters, digits or signs, at least one, and no spaces")
        if self.key is None and not _is_loopback(self.address):
            raise BadInput(
                f"other machines can reach {self.address}: give --api-key or set EDGEATTN_API_KEY, "
                "or leave --host out"
            )

    def check_origin(self, headers: Headers) -> None:
        """Beyond loopback, a machine goes by names that it cannot know, and the key guards it."""
        host = headers.get("host", "")
        name = re.sub(r":\d+$", "", host).strip("[]").lower()
        if _is_loopback(self.address) and name != "localhost" and not _is_loopback(name):
            raise Refusal(403, f"the Host {host!r:.100} is not this server: use localhost", "foreign_host")
        own = f"http://{host}"
        site = headers.get("sec-fetch-site", "none")
        if headers.get("origin", own) != own or site not in ("none", "same-origin"):
            raise Refusal(403, "web pages from another origin may not use this server", "foreign_origin")

    def check_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self.key is not None and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), self.key.encode())
        ):
            message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
            raise Refusal(401, message, "invalid_api_key")


def _is_loopback(name: str) -> bool:
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return False
