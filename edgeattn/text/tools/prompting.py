"""Messages about tools, for a chat template that cannot take them as they are."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from edgeattn.text.template import Message
from edgeattn.text.tools.described import ID_LENGTH
from edgeattn.text.tools.formats import CallFormat

_OFFER = """You can call these functions:
{tools}

To call one, answer with nothing but {{"name": ..., "arguments": {{...}}}}. You will then get its result."""
# Without this, a small model repeats its call.
_GO_ON = "\n\nNow answer me in plain words, or call another function if you must."


def as_plain_messages(
    messages: Sequence[Message], tools: Sequence[Any] | None, form: CallFormat
) -> list[Message]:
    """With calls written into the content. Unless `tools` is None, also the tools and their results."""
    knows_results = tools is None or not (tools or any("tool_calls" in each for each in messages))
    plain: list[dict[str, Any]] = []
    for each, before in zip(messages, [None, *messages], strict=False):
        own = dict(each)
        if calls := own.pop("tool_calls", None):
            own["content"] += form.write([call["function"] for call in calls])
        elif own["role"] == "tool" and not knows_results:
            own = {"role": "user", "content": f"The function returned: {own['content']}{_GO_ON}"}
            if before and before["role"] == "tool":  # templates want the roles to take turns
                own["content"] = f"{plain.pop()['content'].removesuffix(_GO_ON)}\n{own['content']}"
        plain.append(own)
    if tools and plain:
        listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
        parts = [_OFFER.format(tools=listed), plain[0]["content"]]
        plain[0]["content"] = "\n\n".join(reversed(parts) if plain[0]["role"] == "system" else parts)
    return list(plain)


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates refuse a call's id unless it is nine letters or digits."""

    def short(holder: Message, key: str) -> Message:
        given = str(holder.get(key, ""))
        if len(given) == ID_LENGTH and given.isalnum():
            return holder
        return {**holder, key: hashlib.sha256(given.encode()).hexdigest()[:ID_LENGTH]}

    return [
        {**each, "tool_calls": [short(call, "id") for call in each["tool_calls"]]}
        if "tool_calls" in each
        else short(each, "tool_call_id")
        if each["role"] == "tool"
        else each
        for each in messages
    ]
