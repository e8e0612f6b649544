"""Answer a question from a folder of text files.

python ask_folder.py CHAT_MODEL EMBEDDING_MODEL FOLDER "QUESTION"
"""

import re
import sys
from pathlib import Path

import numpy as np

import edgeattn
from edgeattn.text.reading import read_text

PASSAGE_LENGTH, OVERLAP, PASSAGES_SHOWN = 600, 150, 3


def passages(folder: Path) -> list[tuple[Path, str]]:
    """Each paragraph of each file, and long ones in pieces that overlap."""
    found = []
    for path in sorted(each for each in folder.rglob("[!.]*") if each.suffix.lower() in (".txt", ".md")):
        paragraphs = re.split(r"\n\s*\n", read_text(path)) if path.is_file() else []
        for paragraph in filter(None, map(str.strip, paragraphs)):
            starts = range(0, max(len(paragraph) - OVERLAP, 1), PASSAGE_LENGTH - OVERLAP)
            found += [(path, paragraph[start : start + PASSAGE_LENGTH]) for start in starts]
    return found


def main(chat_model: str, embedding_model: str, folder: str, question: str) -> None:
    if not (found := passages(Path(folder))):
        sys.exit(f"{folder} has no .txt or .md file with text in it")
    with edgeattn.load_embedder(embedding_model) as embedder:
        vectors = embedder.embed([text for _, text in found], truncate=True)
        cosines = vectors @ embedder.embed([question], truncate=True)[0] / np.linalg.norm(vectors, axis=1)
    best = [found[index] for index in np.argsort(-cosines)[:PASSAGES_SHOWN]]

    notes = "\n\n".join(text for _, text in best)
    prompt = f"{notes}\n\nAnswer in one sentence, from the notes above: {question}"
    with edgeattn.load(chat_model) as model:
        for piece in model.generate(prompt, temperature=0, max_tokens=200):
            print(piece, end="", flush=True)
    print("\n\nFrom:", ", ".join(dict.fromkeys(path.name for path, _ in best)))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:]) if len(sys.argv) == 5 else sys.exit(__doc__)
    except edgeattn.Error as error:
        sys.exit(str(error))
