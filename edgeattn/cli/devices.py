from dataclasses import asdict

import click

from edgeattn.cli import _options
from edgeattn.cli._output import say_json, say_table


@click.command("devices")
@_options.as_json
def command(as_json: bool) -> None:
    """List the backends and their devices, and why any cannot be used."""
    from edgeattn.plugin.registry import backends

    if as_json:
        say_json([asdict(backend) for backend in backends()])
        return
    rows = []
    for backend in backends():
        if not backend.devices:
            rows.append((backend.name, f"not available: {backend.reason}"))
        for number, device in enumerate(backend.devices):
            name = f"{backend.name}:{number}" if len(backend.devices) > 1 else backend.name
            driver = " (software driver: used only when named)" if device.software else ""
            problem = f", not available: {device.problem}" if device.problem else ""
            rows.append((name, f"{device.name}{driver}{problem}"))
            if details := ", ".join(f"{key}: {value}" for key, value in device.details.items()):
                rows.append(("", details))
    say_table([(name, " ".join(text.splitlines())) for name, text in rows], left=2)
