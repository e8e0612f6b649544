"""A conversation as a file: its cache's file, with the rest in the notes. docs/formats.md has the fields."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgeattn.decode.prefix_cache import CachedSequence, common_prefix, nearest
from edgeattn.decode.scheduler import Scheduler
from edgeattn.decode.slide import LEAST_LIMIT
from edgeattn.errors import BadInput, DeviceLost, Unsupported
from edgeattn.files import as_path
from edgeattn.op import Array
from edgeattn.text.folder import TextFiles
from edgeattn.text.history import History, joined
from edgeattn.text.messages import message
from edgeattn.text.saved import Record, read_record
from edgeattn.text.turns import next_prompt, rendered_again
from edgeattn_models.loading import digests
from edgeattn_models.loading.identity import Identity

if TYPE_CHECKING:
    from edgeattn.cache import KVCache
    from edgeattn.cache.archive import Saved

_log = logging.getLogger("edgeattn")
_LEAST_COSINE = 0.9  # 4-bit weights against float ones give 0.99, and unrelated models about 0


class Saver:
    def __init__(self, scheduler: Scheduler, files: TextFiles, identity: Identity) -> None:
        self._scheduler, self._files, self._identity = scheduler, files, identity

    def save(self, path: Any, history: History, sequence: CachedSequence) -> None:
        path, scheduler = as_path(path), self._scheduler
        vocabulary, template = self._vocabulary(history), self._template(history)

        def write(cache: KVCache | None) -> None:
            cache = cache or scheduler.failover.decoder.manager.new()
            record = Record(
                self._identity, vocabulary, template, history, sequence.tokens[: len(cache)], sequence.limit
            )
            cache.save(path, notes={"conversation": record.as_json()})

        with scheduler.lock:
            scheduler.rewind(sequence, history.tokens)
            try:
                write(self._for_next_turn(history, sequence))
            except (DeviceLost, MemoryError):  # the tokens alone are the conversation
                write(None)

    def resume(self, path: Any, *, any_model: bool) -> tuple[History, CachedSequence]:
        path, scheduler = as_path(path), self._scheduler
        sequence = scheduler.prefixes.new()
        with scheduler.lock:
            record, difference = self._read(path, sequence)
            if difference:
                sequence.drop()
        history, limit = record.history, record.limit
        if not difference:
            if (
                scheduler.capacity.slides
                and limit
                and LEAST_LIMIT <= limit <= (scheduler.capacity.context or limit)
            ):
                sequence.limit = limit
            if self._has_another_template(record):
                _log.warning(f"{path} was saved with another chat template: its messages are rendered again")
                history = rendered_again(self._files, history, keep_fed=True)
                scheduler.rewind(sequence, history.tokens)
            return history, sequence
        refusal = f"{path} is from another model, with {difference}: resume it with the one that saved it"
        only_fed = bool(history.turns) and not _has_messages(history)
        if only_fed and _all_tokens(history).max(initial=0) >= scheduler.failover.decoder.vocab_size:
            raise BadInput(refusal)
        if not any_model:
            what = "tokens" if only_fed else "messages"
            raise BadInput(f"{refusal}, or set any_model to go on from its {what}", about="any_model")
        if not only_fed and not all(turn.messages for turn in history.turns):
            _log.warning(f"the token ids that were fed to {path} are left out: they are another model's")
        return rendered_again(self._files, history, keep_fed=only_fed), sequence

    def _for_next_turn(self, history: History, sequence: CachedSequence) -> KVCache | None:
        """A file holds one cache. If the template will rewrite the last answer, it is a snapshot before."""
        last = history.turns[-1] if history.turns else None
        if sequence.snapshots and last and last.messages and not last.messages[-1].get("tool_calls"):
            with suppress(BadInput, Unsupported):
                following = next_prompt(self._files, history, [message("user", "?")], last.variables)
                rewritten = len(history.tokens) - common_prefix(history.tokens, following)
                scheduler, length = self._scheduler, len(sequence.tokens)
                _, cache = nearest(sequence, max(length - rewritten, 0), scheduler.failover.decoder.manager)
                if cache and scheduler.prefixes.same_angles(len(cache), length):
                    return cache
        return sequence.cache

    def _read(self, path: Path, sequence: CachedSequence) -> tuple[Record, str | None]:
        """What the file holds, and how its model differs from this one. Keys that fit go into `sequence`."""
        from edgeattn.cache import archive

        with archive.opened(path) as file:
            record = read_record(file.header["notes"], path)
            theirs, ours = record.model, self._identity
            # Format 1's hash covers the whole config, so an edit that changes nothing changes it too.
            in_doubt = None in (theirs.content, ours.content) and theirs.sampled != ours.sampled
            if difference := self._difference(record, path, in_doubt):
                return record, difference
            if not in_doubt:
                if theirs.computation and theirs.computation == ours.computation:
                    self._load_cache(file, sequence, record.cached)
                return record, None
            try:
                values = self._first_values(file)
            except BadInput:
                return record, "other layers"
        if values is not None and not self._computes(values, sequence, record.cached):
            return record, "other weights"
        _log.warning(f"{path} was saved with another config or other weights: it goes on from its tokens")
        return record, None

    def _difference(self, record: Record, path: Path, in_doubt: bool) -> str | None:
        """Why its tokens are not this model's, if they are not."""
        theirs, ours, history = record.model, self._identity, record.history
        if theirs.content and ours.content and theirs.content != ours.content:
            return "other weights"
        tokens = np.concatenate([_all_tokens(history), record.cached])
        if tokens.max(initial=0) >= self._scheduler.failover.decoder.vocab_size:
            if not in_doubt:
                raise BadInput(f"{path} is damaged: a token is not in the vocabulary")
            return "another vocabulary"
        if record.vocabulary is not None:
            same = self._vocabulary(history) in (None, record.vocabulary)
        else:  # a template may rewrite some messages, so where the model's hash fits, one is proof enough
            spelled = self._spelled(history)
            same = all(spelled) or (any(spelled) and not in_doubt)
        return None if same else "another vocabulary"

    def _vocabulary(self, history: History) -> str | None:
        """A hash of what the tokens stand for. None where there is no message, or no tokenizer to say."""
        if _has_messages(history):
            with suppress(Unsupported):
                return digests.of_values(self._files.tokenizer.spell(_all_tokens(history).tolist()))
        return None

    def _template(self, history: History) -> str | None:
        """A hash of what the template makes of the messages. None where it makes nothing of them."""
        if _has_messages(history):
            with suppress(Unsupported, BadInput):
                return digests.of_values(self._files.chat.fingerprint(history.messages))
        return None

    def _has_another_template(self, record: Record) -> bool:
        history = record.history
        if (ours := self._template(history)) is None:
            return False
        if record.template is not None:
            return record.template != ours
        # With no hash, the first prompt has to tell. It cannot where it holds the date.
        chat, spell = self._files.chat, self._files.tokenizer.spell
        while len(history.turns) > 1 and _has_messages(earlier := history.undone()):
            history = earlier
        prompt, found = spell(chat.encode(history.messages[:-1])), spell(history.tokens.tolist())
        return not chat.is_dated and prompt.strip() not in found

    def _spelled(self, history: History) -> list[bool]:
        """For each message of the user's, whether this tokenizer finds it in the tokens."""
        if asked := [each["content"] for each in history.messages if each["role"] == "user"]:
            with suppress(Unsupported):
                decode, words = self._files.tokenizer.decode, self._files.chat.words
                whole = "".join(decode(history.tokens.tolist()).split())
                return ["".join(decode(words(text)).split()) in whole for text in asked]
        return []

    def _first_values(self, file: Saved) -> Array | None:
        """Those of the file's first layer, if there is room to read them."""
        with suppress(MemoryError, DeviceLost), self._scheduler.failover.decoder.manager.read(file) as cache:
            return cache.read(0)[1]
        return None

    def _computes(self, values: Array, sequence: CachedSequence, tokens: Array) -> bool:
        """Whether this model gives these first-layer values too, which hardly depend on its config.

        The cache that this fills is the one that the next turn needs.
        """
        scheduler = self._scheduler
        if len(values) and len(tokens) <= (scheduler.capacity.context or len(tokens)):
            with suppress(MemoryError):
                scheduler.logits(sequence, tokens)
                if sequence.cache and len(sequence.cache) == len(tokens):
                    ours = sequence.cache.read(0)[1]
                    norms = np.linalg.norm(ours) * np.linalg.norm(values)
                    return ours.shape == values.shape and bool(np.vdot(ours, values) >= _LEAST_COSINE * norms)
        return True

    def _load_cache(self, file: Saved, sequence: CachedSequence, tokens: Array) -> None:
        """Where there is no room for it now, the next turn rebuilds it or says what is missing."""
        for _ in range(2):
            try:
                cache = self._scheduler.failover.decoder.manager.read(file)
            except (MemoryError, DeviceLost):
                self._scheduler.trim()
                continue
            if len(cache) != len(tokens):
                raise BadInput(f"{file.path} is damaged: it lists {len(tokens)} tokens for {len(cache)} keys")
            sequence.hold(cache, tokens)
            return


def _has_messages(history: History) -> bool:
    return any(turn.messages for turn in history.turns)


def _all_tokens(history: History) -> Array:
    """Also those that `undo` would bring back."""
    return joined(history.tokens, [token for turn in history.turns for token in turn.replaced])
