from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import click

from edgeattn.cli import _input, _model, explained
from edgeattn.cli._output import note
from edgeattn.errors import BadInput, Error

if TYPE_CHECKING:
    from edgeattn.text.answer import Stats
    from edgeattn.text.model import Model
    from edgeattn.text.stream import Stream

_HELP = """\
/undo        take back the last message and its answer
/retry       answer the last message again
/reset       start over, with the same system prompt
/save FILE   write the conversation and its cache
/load FILE   go on from a saved conversation
/stats       backend, speed and cache size
/exit        leave, as does Ctrl-D
Ctrl-C stops an answer. End a line with \\ to continue it. Start a message with // for one /."""
_RETRY_TEMPERATURE = 0.7


@click.command("chat")
@click.argument("name", metavar="MODEL")
@_model.options
@click.option("--any-model", is_flag=True, help="Let /load go on from the messages of another model's chat.")
def command(name: str, system: str | None, any_model: bool, **flags: Any) -> None:
    """Chat with a model. Type /help there for its commands."""
    with _model.loaded(name, flags) as (model, options):
        chat, read = _Chat(model, system, options, any_model), _input.reader()
        while True:
            try:
                chat.take(read())
            except EOFError:
                return
            except KeyboardInterrupt:
                note()
            except Error as error:
                note(f"edgeattn: {explained(error)}")


class _Chat:
    def __init__(self, model: Model, system: str | None, options: dict[str, Any], any_model: bool) -> None:
        self._model, self._options, self._any_model = model, options, any_model
        self._conversation = model.conversation(system=system)
        self._conversation.send("?", **options).close()  # a model that cannot chat says so before any typing
        self._stats: Stats | None = None
        self._unanswered: str | None = None
        self._retries = 0

    def take(self, line: str) -> None:
        command = re.fullmatch(r"/([a-z?]+)(?:\s+(.*))?", line.strip(), re.IGNORECASE | re.DOTALL)
        if command is None:
            if line.strip():
                self._send(line[1:] if line.startswith("//") else line)
            return
        name, argument = command[1].lower(), command[2]
        if name in ("save", "load"):
            if not argument:
                raise BadInput(f"/{name} needs a file: /{name} FILE")
            (self._save if name == "save" else self._load)(_file_name(argument))
            return
        actions = {"undo": self._undo, "retry": self._retry, "reset": self._reset, "stats": self._show_stats}
        actions |= dict.fromkeys(("exit", "quit"), _leave) | dict.fromkeys(("help", "?"), lambda: note(_HELP))
        if name not in actions:
            raise BadInput(f"there is no command /{name}: see /help, or start a message with //")
        if argument:
            raise BadInput(f"/{name} takes nothing after it")
        actions[name]()

    def _send(self, text: str) -> None:
        before, self._unanswered = self._conversation.messages, None
        try:
            self._show(self._conversation.send(text, **self._options))
        finally:
            if self._conversation.messages == before:
                self._unanswered = text

    def _retry(self) -> None:
        if self._unanswered is not None:
            self._send(self._unanswered)
            return
        # The likeliest tokens, or the same seed, would only repeat the answer.
        self._retries += 1
        options = dict(self._options)
        if options["temperature"] is None:
            options["temperature"] = _RETRY_TEMPERATURE
        if options["seed"] is not None:
            options["seed"] ^= self._retries
        self._show(self._conversation.retry(**options))

    def _show(self, answer: Stream) -> None:
        self._stats = answer.stats
        _model.stream(answer)

    def _undo(self) -> None:
        if self._unanswered is None:
            self._conversation.undo()
        self._unanswered = None
        note("Took back the last message.")

    def _reset(self) -> None:
        self._conversation, self._unanswered = (
            self._model.conversation(system=self._conversation.system),
            None,
        )
        self._model.trim()
        note("Started over.")

    def _save(self, path: str) -> None:
        self._conversation.save(path)
        note(f"Saved {self._size()} to {path}.")

    def _load(self, path: str) -> None:
        self._conversation, self._unanswered = self._model.resume(path, any_model=self._any_model), None
        note(f"Loaded {self._size()} from {path}.")

    def _show_stats(self) -> None:
        note(f"{self._size()} | {_model.figures(self._model, self._stats)}")

    def _size(self) -> str:
        return f"{len(self._conversation.messages)} messages in {len(self._conversation)} tokens"


def _file_name(typed: str) -> str:
    """A file that is dragged into a terminal comes quoted, or with its spaces escaped."""
    if len(typed) > 1 and typed[0] == typed[-1] in "'\"":
        return typed[1:-1]
    return typed.replace("\\ ", " ")


def _leave() -> None:
    raise EOFError
