"""The endpoints. Whatever takes long runs on a thread, so that the streams keep flowing."""

import asyncio
import time
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from edgeattn.op import Array
from edgeattn.server.parameters import Fields, Question, chat_question, completion_question, embedding_inputs
from edgeattn.server.refusals import Refusal
from edgeattn.server.replies import ChatReply, CompletionReply, Reply, embeddings_reply
from edgeattn.server.responses import EventStream, JsonResponse
from edgeattn.text.embedder import Embedder
from edgeattn.text.model import Model

Served = TypeVar("Served", Model, Embedder)

_TEXTS_AT_ONCE = 32
"""Between two such groups, another request gets its turn, and a cancelled one ends."""


class Api:
    """An ASGI app, to stand behind a `Gate`."""

    def __init__(self, models: Mapping[str, Model | Embedder]) -> None:
        self._models, self._created = models, int(time.time())
        self._embedding = asyncio.Lock()
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._show_model),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/embeddings", self._embed, methods=["POST"]),
        ]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Within an app, the router raises HTTPException rather than answering in plain text.
        await self._router({**scope, "app": self}, receive, send)

    async def _health(self, request: Request) -> Response:
        return JsonResponse({"status": "ok"})

    async def _list_models(self, request: Request) -> Response:
        return JsonResponse({"object": "list", "data": list(map(self._described, self._models))})

    async def _show_model(self, request: Request) -> Response:
        return JsonResponse(self._described(self._served_name(request.path_params["name"])))

    async def _chat(self, request: Request) -> Response:
        fields = Fields(request.state.body)
        name, model = self._model(fields, Model)
        return await _answer(ChatReply, name, model, chat_question(fields))

    async def _complete(self, request: Request) -> Response:
        fields = Fields(request.state.body)
        name, model = self._model(fields, Model)
        return await _answer(CompletionReply, name, model, completion_question(fields))

    async def _embed(self, request: Request) -> Response:
        fields = Fields(request.state.body)
        name, embedder = self._model(fields, Embedder)
        texts, truncate, encoding = embedding_inputs(fields, embedder.size)
        tokens = await asyncio.to_thread(embedder.count_tokens, texts, truncate=truncate)
        by_length, vectors = sorted(set(texts), key=lambda text: (len(text), text)), dict[str, Array]()
        for start in range(0, len(by_length), _TEXTS_AT_ONCE):
            group = by_length[start : start + _TEXTS_AT_ONCE]
            async with self._embedding:
                rows = await asyncio.to_thread(embedder.embed, group, truncate=truncate)
            vectors.update(zip(group, rows, strict=True))
        return JsonResponse(embeddings_reply(name, (vectors[text] for text in texts), tokens, encoding))

    def _described(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "edgeattn"}

    def _model(self, fields: Fields, kind: type[Served]) -> tuple[str, Served]:
        name = self._served_name(fields.require("model", str))
        if not isinstance(model := self._models[name], kind):
            does, path = ("embeds", "embeddings") if kind is Model else ("writes text", "chat/completions")
            raise Refusal(400, f"the model {name} {does}: ask it at /v1/{path}", "wrong_model", "model")
        return name, model

    def _served_name(self, asked: str) -> str:
        """A name is only ever compared, never opened."""
        names = [asked] if asked in self._models else [x for x in self._models if PurePath(x).name == asked]
        if len(names) != 1:
            message = f"the model {asked!r:.100} is not served here: choose from {', '.join(self._models)}"
            raise Refusal(404, message, "model_not_found", "model")
        return names[0]


async def _answer(kind: type[Reply], name: str, model: Model, question: Question) -> Response:
    raw = isinstance(question.prompt, str)
    answer = await asyncio.to_thread(model.generate, question.prompt, raw=raw, **question.options)
    reply = kind(name, answer, with_logprobs=question.options.get("logprobs") is not None)
    if question.streams:
        return EventStream(reply.chunks(question.streams_usage))
    return JsonResponse(await reply.whole())
