"""A checkpoint or an ONNX export, which is converted and fused on first use."""

import os
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import edgeattn_models
from edgeattn import graph
from edgeattn.errors import BadInput, desktop_packages
from edgeattn.plugin import disk_cache
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Manifest
from edgeattn.progress import Progress
from edgeattn.snapshot import Snapshot, changed_while_read
from edgeattn_models import Source, read_json
from edgeattn_models.embedding_files import is_embedding_model, text_files
from edgeattn_models.loading import digests
from edgeattn_models.loading.conversions import cached
from edgeattn_models.loading.digests import KnownFiles
from edgeattn_models.loading.identity import FusedModel, Identity
from edgeattn_models.refusals import wrong_kind_error

DEFAULT_WEIGHTS = "int8"
EMBEDDER_WEIGHTS = "float16"  # vectors are kept, and compared with those that other programs made


class _Standard(NamedTuple):
    """The model as standard ONNX."""

    graph: Path
    files: KnownFiles
    identity: Identity | None = None
    """Of a checkpoint. An export's is found once fusing has checked the graph."""


class SourceModel:
    """The ModelFiles."""

    def __init__(self, source: Source, weights: str | None, embeds: bool | None = False) -> None:
        if source.onnx is not None and weights not in (None, "int8", "int4"):
            raise BadInput(
                f"weights is {weights}, but {source.onnx} keeps its own weights unless they are quantized: "
                "leave it out, choose int8 or int4, or name a safetensors model",
                about="weights",
            )
        self.source, self.folder = source, source.folder
        self.is_export = source.onnx is not None
        self.embeds = embeds is not False and is_embedding_model(source.folder, source.onnx)
        if embeds and not self.embeds:
            raise wrong_kind_error(source.onnx or source.folder, embeds=False)
        default = EMBEDDER_WEIGHTS if self.embeds else DEFAULT_WEIGHTS
        self.weights = weights if self.is_export else weights or default
        self.text_files = text_files(self.folder, embeds=self.embeds)
        self.snapshot = Snapshot([*source.files, *(self.folder / name for name in self.text_files)])
        if not all(self.snapshot.stamps[path] for path in source.files):
            raise changed_while_read(self.folder)
        self._configs = [path for path in source.files if path.suffix == ".json"]
        self._tensors = [path for path in source.files if path.suffix != ".json"]

    def read(self, progress: Progress | None) -> FusedModel:
        with self.snapshot.unchanged():
            if self.is_export and not self.embeds and is_embedding_model(self.folder, self.source.onnx):
                raise wrong_kind_error(self.source.onnx or self.folder, embeds=True)
            standard = self._standard(progress)
            folder, files = self._fuse(standard)
            with files.unchanged():
                fused = Fused.read(folder)
            identity = standard.identity or self._identify_export(fused.manifest)
        return FusedModel(_relocated(fused, standard), identity, standard.files)

    def onnx(self, progress: Progress | None) -> tuple[Path, KnownFiles]:
        """The standard graph, and all of its files."""
        with self.snapshot.unchanged():
            return self._standard(progress)[:2]

    def _standard(self, progress: Progress | None) -> _Standard:
        if not self.is_export:
            return self._converted(progress)
        return self._quantized(self.weights, progress) if self.weights else self._exported

    @cached_property
    def _exported(self) -> _Standard:
        assert self.source.onnx
        hashes = dict(zip(self._tensors, digests.of_files(self._tensors), strict=True))
        return _Standard(self.source.onnx, KnownFiles(self.snapshot, hashes))

    def _quantized(self, weights: str, progress: Progress | None) -> _Standard:
        export = self._exported

        def quantize(target: Path) -> None:
            with desktop_packages(f"quantizing {export.graph}"):
                from edgeattn_models.loading.quantizing import quantize_export

            with self.snapshot.unchanged():
                quantize_export(
                    export.graph, target, weights, progress and partial(progress, "Quantizing the model")
                )

        key = digests.of_values([*export.files.hashes.values()], weights, edgeattn_models.VERSION)
        folder, files = cached(weights, key, export.graph, quantize)
        return _Standard(folder / "model.onnx", files)

    def _identify_export(self, manifest: Manifest) -> Identity:
        standard = self._exported
        key = disk_cache.digest("onnx", *standard.files.hashes.values())
        if (content := disk_cache.load("files", key)) is None:
            from edgeattn_models.loading.onnx_digest import of_onnx

            with self.snapshot.unchanged():
                content = of_onnx(standard.graph).encode()
            disk_cache.save("files", key, content)
        # The content leaves out the graph's notes on shapes, which can decide what is fused, and how.
        layers = [(each.past, each.layer, each.kv_heads, each.rope_dim) for each in manifest.attentions]
        quantized = (self.weights, edgeattn_models.VERSION) if self.weights else ()
        computation = digests.of_values(content.decode(), layers, graph.VERSION, *quantized)
        return Identity(content.decode(), self._sampled, computation)

    def _converted(self, progress: Progress | None) -> _Standard:
        from edgeattn_models.config import read_model

        config, weights = read_model(self.folder, embeds=self.embeds), str(self.weights)
        hashing = partial(
            digests.of_tensors, self._tensors, progress and partial(progress, "Hashing the model")
        )
        content = digests.remembered("tensors", self._tensors, hashing)
        key = digests.of_values(content, config, weights, edgeattn_models.VERSION)

        def convert(target: Path) -> None:
            converting = progress and partial(progress, "Converting the model")
            with self.snapshot.unchanged():
                edgeattn_models.convert(
                    self.folder, target, weights=weights, progress=converting, embeds=self.embeds
                )
                if edgeattn_models.locate(self.folder, progress=False) != self.source:  # other shards
                    raise changed_while_read(self.folder)

        folder, files = cached(weights, key, self.folder, convert)
        identity = Identity(content, self._sampled, digests.of_values(key, graph.VERSION))
        return _Standard(folder / "model.onnx", files, identity)

    def _fuse(self, standard: _Standard) -> tuple[Path, KnownFiles]:
        def fuse(target: Path) -> None:
            from edgeattn.ort.calibration import calibrated

            with standard.files.unchanged():
                if self.embeds:
                    graph.fuse_model(standard.graph, lowers=True).write(target)
                    return
                graph.fuse_decoder(standard.graph, target)
                calibrated(_relocated(Fused.read(target), standard)).write(target)

        # A fused graph names the files of its weights, with their links followed.
        real = {path.resolve(): each for path, each in standard.files.hashes.items()}
        root = os.path.commonpath([path.parent for path in real])
        names = {path.relative_to(root).as_posix(): each for path, each in real.items()}
        kind = f"{self.weights or 'onnx'}-{'encoder' if self.embeds else 'fused'}"
        return cached(kind, digests.of_values(names, graph.VERSION), self.source.onnx or self.folder, fuse)

    @cached_property
    def _sampled(self) -> str:
        samples = digests.remembered("samples", self._tensors, lambda: [*map(digests.sampled, self._tensors)])
        return digests.sampled_model(samples, map(read_json, self._configs))


def _relocated(fused: Fused, standard: _Standard) -> Fused:
    """With the weights' folder where it is now, which may not be where it was when the model was fused."""
    real = [path.resolve() for path in standard.files.hashes]
    for folder in (folder for path in real for folder in path.parents):
        if all(folder / name in real for name in fused.manifest.weights):
            return replace(fused, manifest=replace(fused.manifest, weights_folder=str(folder)))
    raise changed_while_read(standard.graph)  # it reads a file that was not hashed
