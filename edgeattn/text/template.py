"""A chat template, rendered as transformers renders it, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import Any, NoReturn, TypeAlias

from jinja2 import TemplateError, ext, nodes, parser, sandbox

from edgeattn.errors import BadInput

Message: TypeAlias = Mapping[str, Any]
Variables: TypeAlias = Mapping[str, Any]
"""What a template gets beside the messages: `tools`, and options such as `enable_thinking`."""

NO_VARIABLES: Variables = MappingProxyType({})


class Template:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        """`tokens` are the named special ones, such as bos_token."""
        self.source = source
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_now, tools=None, documents=None)
        try:
            self._template = environment.from_string(source, dict(tokens))
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise BadInput(
                f"the model's chat template is broken ({_one_line(error)}): repair it, or use raw text"
            ) from None

    def render(
        self, messages: Sequence[Message], variables: Variables = NO_VARIABLES, *, opens: bool = True
    ) -> str:
        """If it `opens`, up to where the assistant's next answer starts."""
        try:
            return self._template.render({**variables, "messages": messages, "add_generation_prompt": opens})
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail as any does
            raise BadInput(f"the model's chat template refuses these messages: {_one_line(error)}") from None


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance variable)

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__
