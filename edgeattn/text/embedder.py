"""`edgeattn.load_embedder`, and the model that it gives."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

import edgeattn_models
from edgeattn.decode.encoder import Encoder
from edgeattn.errors import BadInput, Error, Unsupported
from edgeattn.op import Array, checks
from edgeattn.ort.encoders import check_inputs
from edgeattn.plugin.choice import check_choice
from edgeattn.program.manifest import Manifest
from edgeattn.program.report import Report
from edgeattn.progress import Progress, reporting_to
from edgeattn.text.embedding_pooling import Pooling
from edgeattn.text.embedding_tokens import EmbeddingTokens, optional_config
from edgeattn.text.reading import checked_text
from edgeattn_models.embedding_files import MODULES, POOLED_OUTPUT, PROMPTS_CONFIG, TOKEN_OUTPUTS
from edgeattn_models.loading.digests import KnownFiles
from edgeattn_models.loading.find import find


def is_embedder(model: str | os.PathLike[str], *, progress: Progress | None = None) -> bool:
    """Whether `load_embedder` is for this model, and not `load`. It is downloaded, but not converted."""
    return find(_checked_name(model), None, progress=progress is not None, embeds=None).embeds


def load_embedder(
    model: str | os.PathLike[str],
    *,
    backend: str = "auto",
    weights: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Embedder:
    """An embedding model from a hub name, an .onnx file or a folder, which may be a prepared one.

    `weights` is what safetensors are converted to, float16 by default. The rest is as for `load`.
    """
    # A wrong option should not wait for a download.
    weights = None if weights is None else checks.one_of("weights", weights, edgeattn_models.WEIGHTS)
    if progress is not None and not callable(progress):
        raise BadInput(f"progress must be a function of (label, done, total), or None, not {progress!r}")
    check_choice(backend, threads)

    files = find(_checked_name(model), weights, progress=progress is not None, embeds=True)
    fused = files.read(progress)
    with files.snapshot.unchanged():
        texts = EmbeddingFiles(files.folder, fused.fused.manifest)
    with reporting_to(progress), fused.weights.unchanged():
        return Embedder(Encoder(fused.fused, texts.output, backend, threads), texts, fused.weights)


class EmbeddingFiles:
    """What a model's folder says about the way into its encoder, and the way out."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        check_inputs(manifest)
        self.tokens = EmbeddingTokens(folder, manifest.context_length, manifest.vocabulary)
        shapes = {each.name: each.shape or () for each in manifest.outputs}
        # An export from sentence-transformers has the modules in its graph, and may lack their files.
        names = (
            (*TOKEN_OUTPUTS, POOLED_OUTPUT)
            if (folder / MODULES).exists()
            else (POOLED_OUTPUT, *TOKEN_OUTPUTS)
        )
        self.output = next((name for name in names if name in shapes), names[0])
        shape, is_pooled = shapes.get(self.output, ()), self.output == POOLED_OUTPUT
        features = shape[-1] if len(shape) == (2 if is_pooled else 3) else None
        if not isinstance(features, int):
            raise Unsupported(
                f"the model's output {self.output} has the shape {shape}, with no known width: "
                "export it for feature extraction"
            )
        self.pooling = Pooling(folder, features, is_pooled=is_pooled)
        kept = optional_config(folder / PROMPTS_CONFIG).count("truncate_dim", self.pooling.size)
        self.size = min(kept, self.pooling.size)


class Embedder:
    """Made by `edgeattn.load_embedder`. Several threads may call it at once."""

    def __init__(self, encoder: Encoder, files: EmbeddingFiles, weights: KnownFiles) -> None:
        self._encoder, self._tokens, self._pooling = encoder, files.tokens, files.pooling
        self._size = files.size
        self._weights: KnownFiles | None = weights  # which keeps `edgeattn models` from removing them

    @property
    def size(self) -> int:
        """The numbers in a vector."""
        return self._size

    @property
    def context_length(self) -> int:
        """The most tokens in a text, with its prompt and the tokens that the model puts around it."""
        return self._tokens.limit

    @property
    def prompts(self) -> Mapping[str, str]:
        """What the model's makers put before a text, by name, such as "query"."""
        return dict(self._tokens.prompts)

    @property
    def report(self) -> Report:
        """What was fused, and where it runs."""
        return self._encoder.report

    def embed(
        self,
        texts: Iterable[str],
        *,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Array:
        """float32 (texts, size). Too long a text raises ContextFull, or with `truncate` is cut.

        `prompt`, or the one of `prompts` that `prompt_name` names, goes before each text.
        """
        prompt = self._tokens.prompt(prompt, prompt_name)
        encoded, prompt_tokens = self._encode(texts, prompt, truncate), self._tokens.prompt_tokens(prompt)
        vectors = np.empty((len(encoded), self._size), np.float32)
        for index, output in self._encoder.run(encoded):
            if not np.isfinite(output).all():
                raise Error(
                    f"backend {self.report.backend} computed NaN or infinity for text {index + 1}: "
                    "try another backend, or other weights"
                )
            vectors[index] = self._pooling(output, prompt_tokens)[: self._size]
        return vectors

    def count_tokens(
        self,
        texts: Iterable[str],
        *,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> int:
        """All that `embed` would read for the same arguments. It raises the same errors."""
        return sum(map(len, self._encode(texts, self._tokens.prompt(prompt, prompt_name), truncate)))

    def close(self) -> None:
        self._encoder.close()
        self._weights = None

    def __enter__(self) -> Embedder:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _encode(self, texts: Iterable[str], prompt: str, truncate: bool) -> list[list[int]]:
        if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
            raise BadInput(
                f"texts must be a list of strings, not {type(texts).__name__}: write [text] for one"
            )
        truncate = checks.flag("truncate", truncate)
        named = ((f"text {number}", text) for number, text in enumerate(texts, 1))
        return [
            self._tokens.encode(prompt + checked_text(name, text), name, truncate=truncate)
            for name, text in named
        ]


def _checked_name(model: object) -> str | os.PathLike[str]:
    if not isinstance(model, str | os.PathLike):
        raise BadInput(f"the model is a hub name, a folder or an .onnx file, not {model!r}")
    return model
