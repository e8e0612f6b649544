"""Messages as the chat APIs write them."""

import re
from collections.abc import Mapping
from typing import Any

from edgeattn.errors import BadInput
from edgeattn.text.reading import checked_json, checked_text
from edgeattn.text.template import Message
from edgeattn.text.tools.described import checked_calls

_MEDIA = {"image": "images", "audio": "audio clips", "video": "videos", "file": "files", "document": "files"}
"""A word in the type or the key under which chat APIs attach something, and what that is."""


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def checked_messages(messages: Any) -> list[Message]:
    """Content in parts is joined."""
    if not isinstance(messages, list | tuple):
        raise BadInput(f"a prompt is a string or a list of messages, not {type(messages).__name__}")
    checked: list[Message] = []
    for number, each in enumerate(messages, 1):
        role = each.get("role") if isinstance(each, Mapping) else None
        if not isinstance(role, str) or not re.fullmatch(r"\w+", role.strip()):
            raise BadInput(f"message {number} has no usable role: write {{'role': 'user', 'content': '...'}}")
        refuse_media(f"message {number}", each)
        has_more = each.get("tool_calls") or each.get("reasoning_content")
        content = "" if each.get("content") is None and has_more else each.get("content")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        content = checked_text(f"the content of message {number}", content)
        given = {key: value for key, value in each.items() if value is not None and key != "content"}
        if calls := given.pop("tool_calls", None):  # to a template, an empty list is a call too
            given["tool_calls"] = checked_calls(f"message {number}", calls)
        checked_text(f"the reasoning of message {number}", given.get("reasoning_content", ""))
        given = checked_json(f"message {number}", given) if len(given) > 1 else given
        checked.append(given | {"role": role.strip().lower(), "content": content})
    return checked


def is_continued(last: Message) -> bool:
    """Whether an answer goes on from this message, if it is the prompt's last."""
    return last["role"] == "assistant" and "tool_calls" not in last


def refuse_media(name: str, message: Message) -> None:
    """APIs attach media as parts of the content, such as {"type": "image_url"}, or beside it, as "images"."""
    content = message.get("content")
    labels = [key for key in ("images", "audio", "videos", "files") if message.get(key)]
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            labels += [part["type"]] if "type" in part else [] if _is_text_part(part) else part
    for label in labels:
        for word in str(label).lower().split("_"):
            if media := _MEDIA.get(word.removesuffix("s")):
                raise BadInput(f"{name} holds {label!r:.50}, and {media} are not supported: send only text")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
