"""What tells an embedding model from a language model, and the files that sentence-transformers adds."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from edgeattn.errors import BadInput, Unsupported
from edgeattn_models.formats import pickle_error, read_json, read_json_list
from edgeattn_models.layout import TEXT_FILES, Folder, Listing, graph_outputs, inside

MODULES = "modules.json"
TRANSFORMER_CONFIG, PROMPTS_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"
TOKEN_OUTPUTS, POOLED_OUTPUT = ("last_hidden_state", "token_embeddings"), "sentence_embedding"
_SCORES = ("Classification", "QuestionAnswering", "MultipleChoice")


class SentenceModule(NamedTuple):
    kind: str
    """The class in sentence-transformers, such as Pooling."""
    folder: str


def is_embedding_model(folder: Path, graph: Path | None) -> bool:
    """`folder` has the configs. Of `graph`, only the names of the outputs are read."""
    if graph is not None:
        outputs = graph_outputs(graph)
        return "logits" not in outputs and not outputs.isdisjoint((*TOKEN_OUTPUTS, POOLED_OUTPUT))
    config = read_json(folder / "config.json")
    if any(each in str(config.get("architectures")) for each in _SCORES):
        return (folder / MODULES).exists() and "Pooling" in str(read_json_list(folder / MODULES))
    return (folder / MODULES).exists() or is_encoder(config.get("model_type"))


def is_encoder(model_type: object) -> bool:
    return isinstance(model_type, str) and ("bert" in model_type or model_type == "mpnet")


def read_modules(path: Path) -> list[SentenceModule]:
    """Those after the transformer, in their order."""
    modules = []
    for entry in read_json_list(path):
        match entry:
            case {"type": str(kind), "path": str(folder)}:
                is_own = kind.startswith("sentence_transformers.")
                name = kind.rpartition(".")[2] if is_own else kind
                modules.append(SentenceModule(name, "" if folder in ("", ".") else inside(folder, path)))
            case _:
                raise BadInput(f"{path} has an entry with no type or no path: download it again")
    if [each.kind for each in modules[:2]] != ["Transformer", "Pooling"] or modules[0].folder:
        raise Unsupported(
            f"{path} starts with {', '.join(f'{each.kind!r:.60}' for each in modules[:2]) or 'nothing'}, and "
            "edgeattn needs a Transformer in the top folder and then a Pooling: name another embedding model"
        )
    for kind, _ in modules[2:]:
        if kind not in ("Dense", "Normalize", "Dropout"):
            raise Unsupported(
                f"{path} has the module {kind!r:.60}, and after pooling edgeattn applies Dense and "
                "Normalize: name another embedding model"
            )
    return modules[1:]


def text_files(folder: Path, *, embeds: bool) -> Sequence[str]:
    """All that a model may have beside its graph and its weights."""
    return [*TEXT_FILES, *embedding_files(Folder(folder))] if embeds else TEXT_FILES


def embedding_files(listing: Listing, top: str = "") -> list[str]:
    """Those that there are. `top` is the folder of the configs, with its slash."""
    names = [MODULES, TRANSFORMER_CONFIG, PROMPTS_CONFIG]
    for kind, folder in read_modules(listing.fetch(top + MODULES)) if listing.has(top + MODULES) else ():
        weights = f"{folder}/model.safetensors"
        is_pickled = listing.has(f"{top}{folder}/pytorch_model.bin") and not listing.has(top + weights)
        if kind == "Dense" and is_pickled:
            raise pickle_error(f"{listing}/{top}{folder}")
        names += [f"{folder}/config.json", weights] if folder else []
    return [top + name for name in names if listing.has(top + name)]
