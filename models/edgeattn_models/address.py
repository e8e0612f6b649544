"""How people name a model on the Hugging Face hub."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/{_REPO}"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?P<path>/[^?#]*)?)?/?(?:[?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_NAME = re.compile(rf"(?:hf://)?{_REPO}(?P<path>/[^@]*)?(?:@(?P<revision>\S+))?", re.ASCII)


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None
    path: str
    """A file or a folder in the repository, or nothing."""

    def __str__(self) -> str:
        return f"{self.repo}/{self.path}".rstrip("/") + (f"@{self.revision}" if self.revision else "")


def parse_address(name: str) -> Address | None:
    """`owner/model[/path][@revision]` or a page's URL. None where `name` can only be meant as a path."""
    match = _URL.fullmatch(name.strip()) or _NAME.fullmatch(name.strip())
    if not match or match["repo"].lower().endswith((".onnx", ".safetensors", ".gguf")):
        return None
    path = unquote(match["path"] or "").strip("/")
    if ".." in path.split("/"):
        return None
    return Address(match["repo"], match["revision"] and unquote(match["revision"]), path)
