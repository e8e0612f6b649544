"""Answers and vectors in OpenAI's shapes."""

import base64
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, TypeAlias

from edgeattn.errors import OverBudget
from edgeattn.op import Array
from edgeattn.text.logprobs import Logprob
from edgeattn.text.parsing import Delta
from edgeattn.text.stream import Stream
from edgeattn.text.tools.described import ToolCall

Json: TypeAlias = dict[str, Any]

_CHUNK_SECONDS = 0.03
"""Tokens that come faster share a chunk. Sending each alone takes a core from the model."""
_IMPOSSIBLE = -9999.0  # OpenAI's logprob for it, since JSON has no infinity


class Reply(ABC):
    """One answer, read whole or in chunks."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, answer: Stream, with_logprobs: bool) -> None:
        self._answer, self._with_logprobs = answer, with_logprobs
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Json:
        answer = self._answer
        async for _ in self._deltas(interval=3600):
            pass
        delta = Delta(answer.text, answer.reasoning, tuple(answer.tool_calls), tuple(answer.logprobs))
        choice = self._choice(self._whole_content(delta), delta, self._finish_reason())
        return self._head | {"object": self.whole_kind, "choices": [choice], "usage": self._usage()}

    async def chunks(self, with_usage: bool) -> AsyncGenerator[Json, None]:
        head = self._head | {"object": self.chunk_kind} | ({"usage": None} if with_usage else {})
        async with aclosing(self._deltas(_CHUNK_SECONDS)) as deltas:
            async for delta in deltas:
                yield head | {"choices": [self._choice(self._chunk_content(delta), delta, None)]}
        yield head | {"choices": [self._choice(self._chunk_content(Delta()), Delta(), self._finish_reason())]}
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    @abstractmethod
    def _whole_content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json: ...

    async def _deltas(self, interval: float) -> AsyncGenerator[Delta, None]:
        """An answer that fills the whole budget ends like one that fills the context."""
        async with self._answer:
            try:
                async for delta in self._answer.deltas(interval=interval):
                    yield delta
            except OverBudget:
                if not self._answer.stats.answer_tokens:
                    raise

    def _choice(self, content: Json, delta: Delta, finish_reason: str | None) -> Json:
        logprobs = self._logprobs(delta.logprobs) if self._with_logprobs else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _finish_reason(self) -> str:
        if self._answer.stats.finish != "stop":
            return "length"
        return "tool_calls" if self._answer.tool_calls else "stop"

    def _usage(self) -> Json:
        stats = self._answer.stats
        return {
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": stats.answer_tokens,
            "total_tokens": stats.prompt_tokens + stats.answer_tokens,
            "prompt_tokens_details": {"cached_tokens": max(stats.prompt_tokens - stats.prefilled_tokens, 0)},
        }


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _has_begun = False
    _calls_sent = 0

    def _whole_content(self, delta: Delta) -> Json:
        content = delta.text or (None if delta.tool_calls else "")
        others = _given(reasoning_content=delta.reasoning, tool_calls=list(map(_call, delta.tool_calls)))
        return {"message": {"role": "assistant", "content": content, "refusal": None, **others}}

    def _chunk_content(self, delta: Delta) -> Json:
        calls = [{"index": index, **_call(x)} for index, x in enumerate(delta.tool_calls, self._calls_sent)]
        opening = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun, self._calls_sent = True, self._calls_sent + len(calls)
        return {
            "delta": opening | _given(content=delta.text, reasoning_content=delta.reasoning, tool_calls=calls)
        }

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        def entry(each: Logprob) -> Json:
            return {"token": each.text, "logprob": _finite(each), "bytes": list(each.bytes)}

        content = [entry(each) | {"top_logprobs": list(map(entry, each.top))} for each in logprobs]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"
    _offset = 0

    def _whole_content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    _chunk_content = _whole_content

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += len(each.text)
        return {
            "tokens": [each.text for each in logprobs],
            "token_logprobs": list(map(_finite, logprobs)),
            # Parts of characters share the text U+FFFD, and the likeliest keeps it.
            "top_logprobs": [{x.text: _finite(x) for x in (each, *each.top[::-1])} for each in logprobs],
            "text_offset": offsets,
        }


def embeddings_reply(model: str, vectors: Iterable[Array], tokens: int, encoding: str) -> Json:
    def encoded(vector: Array) -> Any:
        if encoding == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    data = [{"object": "embedding", "index": i, "embedding": encoded(x)} for i, x in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}


def _call(call: ToolCall) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return call.as_json() | {"function": {"name": call.name, "arguments": arguments}}


def _finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _IMPOSSIBLE)


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
