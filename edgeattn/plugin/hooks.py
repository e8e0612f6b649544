"""The one hook. A plugin is a module named by an entry point in the group "edgeattn"."""

from collections.abc import Iterable

import pluggy

from edgeattn.plugin.interface import Backend

hookspec = pluggy.HookspecMarker("edgeattn")
hookimpl = pluggy.HookimplMarker("edgeattn")


@hookspec
def edgeattn_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """The plugin's backends. Every program that uses edgeattn calls this, so it touches no driver."""
