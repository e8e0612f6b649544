"""`edgeattn.load`, and the model that it gives."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import edgeattn_models
from edgeattn.cache.budget import checked_allocator, parse_bytes
from edgeattn.decode.failover import Failover
from edgeattn.decode.scheduler import Scheduler
from edgeattn.errors import BadInput
from edgeattn.graph.inspection import contradictions
from edgeattn.op import checks
from edgeattn.plugin import Allocator
from edgeattn.plugin.choice import check_choice
from edgeattn.program.report import Report
from edgeattn.progress import Progress, reporting_to
from edgeattn.text.answer import Answer
from edgeattn.text.background import Background
from edgeattn.text.conversation import Conversation
from edgeattn.text.folder import TextFiles
from edgeattn.text.generating import Job, finish_all, steps_of
from edgeattn.text.messages import checked_messages
from edgeattn.text.prompts import Prompts
from edgeattn.text.reading import checked_text
from edgeattn.text.saving import Saver
from edgeattn.text.stream import Deltas, Stream
from edgeattn.text.template import Message
from edgeattn.text.turns import history_of
from edgeattn_models.loading.find import find

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from edgeattn.text.options import Options

_log = logging.getLogger("edgeattn")


def load(
    model: str | os.PathLike[str],
    *,
    backend: str = "auto",
    kv: str = "int8",
    weights: str | None = None,
    threads: int | None = None,
    budget: int | str | None = None,
    on_full: str = "error",
    prefill_size: int | None = None,
    allocator: Allocator | None = None,
    progress: Progress | None = None,
) -> Model:
    """A language model from a hub name, an .onnx file or a folder, which may be a prepared one.

    `weights` is what safetensors are converted to, int8 by default. `on_full` is "error" or "slide".
    `progress` is called with a label, how much is done and how much there is.
    """
    # A wrong option should not wait for a download.
    if not isinstance(model, str | os.PathLike):
        raise BadInput(f"the model is a hub name, a folder or an .onnx file, not {model!r}")
    kv = checks.kv_type(kv)
    slides = checks.one_of("on_full", on_full, ("error", "slide")) == "slide"
    weights = None if weights is None else checks.one_of("weights", weights, edgeattn_models.WEIGHTS)
    budget = None if budget is None else parse_bytes(budget)
    prefill_size = None if prefill_size is None else checks.count("prefill_size", prefill_size)
    allocator = checked_allocator(allocator)
    if progress is not None and not callable(progress):
        raise BadInput(f"progress must be a function of (label, done, total), or None, not {progress!r}")
    check_choice(backend, threads)

    model_files = find(model, weights, progress=progress is not None)
    with model_files.snapshot.unchanged():
        files = TextFiles(model_files.folder)
    files.read_ahead()
    fused = model_files.read(progress)
    if model_files.weights is None:  # an export: the converter itself speaks up about a config
        for warning in contradictions(fused.fused.manifest, files.config):
            _log.warning(f"{warning}; edgeattn follows the graph")
    with reporting_to(progress):
        failover = Failover(
            fused.fused,
            backend,
            allocator,
            fused.weights.unchanged,
            kv=kv,
            threads=threads,
            budget=budget,
            prefill_size=prefill_size,
        )
    context = min(filter(None, (failover.decoder.context_length, files.context_length)), default=None)
    scheduler = Scheduler(failover, context=context, budget=budget, slides=slides, progress=progress)
    return Model(scheduler, Prompts(files, scheduler), Saver(scheduler, files, fused.identity))


class Model:
    """Made by `edgeattn.load`. Its answers and conversations share one scheduler."""

    def __init__(self, scheduler: Scheduler, prompts: Prompts, saver: Saver) -> None:
        self._scheduler, self._prompts, self._saver = scheduler, prompts, saver
        self._background = Background(scheduler)

    @property
    def report(self) -> Report:
        """What was fused, and where it runs."""
        return self._scheduler.failover.decoder.report

    @property
    def context_length(self) -> int | None:
        return self._scheduler.capacity.context

    @property
    def cache_nbytes(self) -> int:
        """What the cache's pages take."""
        return self._scheduler.failover.decoder.manager.nbytes

    def generate(
        self, prompt: str | Sequence[Message], *, raw: bool = False, **options: Unpack[Options]
    ) -> Stream:
        """The answer to a user's message, or to a list of messages.

        With `raw`, or if the model has no chat template, a string is continued as it stands.
        """
        answer, head = self._prompts.open(prompt, raw, options)
        return Stream(Deltas(self._background, self._job(answer, head)), answer)

    def generate_batch(
        self, prompts: Iterable[str | Sequence[Message]], *, raw: bool = False, **options: Unpack[Options]
    ) -> list[str]:
        """The text that `generate` gives for each prompt, computed together."""
        if options.get("tools") or options.get("logprobs") is not None:
            raise BadInput("a batch gives only texts: for tools or logprobs, read several `generate` at once")
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise BadInput(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        answers = []
        for number, prompt in enumerate(prompts, 1):
            try:
                answers.append(self._prompts.open(prompt, raw, options))
            except BadInput as error:
                raise BadInput(f"prompt {number}: {error}") from None
        finish_all(self._scheduler, (self._job(*each) for each in answers))
        return [answer.so_far.text for answer, _ in answers]

    def conversation(
        self, *, system: str | None = None, messages: Sequence[Message] | None = None
    ) -> Conversation:
        """It may start from `messages`. If the last is not the assistant's, `retry` answers it."""
        system = None if system is None else checked_text("the system prompt", system)
        earlier = [] if messages is None else checked_messages(messages)
        if earlier and earlier[0]["role"] == "system":
            if system is not None:
                raise BadInput("there are two system prompts: give it as `system` or as the first message")
            system = earlier.pop(0)["content"]
        history = history_of(self._prompts.files, system, earlier)
        return Conversation(
            self._background, self._prompts, self._saver, history, self._scheduler.prefixes.new()
        )

    def resume(self, path: str | os.PathLike[str], *, any_model: bool = False) -> Conversation:
        """A conversation from what `Conversation.save` wrote, on any backend.

        One that another model saved is refused, or with `any_model` goes on from its messages,
        or from its tokens if all of them were fed.
        """
        history, sequence = self._saver.resume(path, any_model=any_model)
        return Conversation(self._background, self._prompts, self._saver, history, sequence)

    def trim(self) -> None:
        """Drop the prefixes that are kept for reuse, and give back the memory that no conversation holds."""
        self._scheduler.trim()

    def close(self) -> None:
        self._scheduler.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _job(self, answer: Answer, head: int) -> Job:
        sequence = self._scheduler.prefixes.new(head)
        return Job(steps_of(self._scheduler, sequence, answer, retire=True), sequence)
