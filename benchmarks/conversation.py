"""What a conversation costs beyond its kernels: sampling, a second start, batches, resuming and sliding.

python benchmarks/conversation.py [sampling|overhead|steps|start|batch|resume|slide ...] [--model NAME]
"""

import argparse
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from prose import long_prose
from timing import interleaved, print_header, print_row, print_setting

import edgeattn
from edgeattn.plugin.cores import performance_cores
from edgeattn.text.answer import Answer
from edgeattn.text.folder import TextFiles
from edgeattn.text.options import settle
from edgeattn.text.tokenizer import Detokenizer
from edgeattn_cpu import library
from edgeattn_models import locate
from edgeattn_models.loading.source_model import SourceModel

QUESTION = "What is the capital of France?"
ROUNDS = 3
SCRATCH = 2**19  # bytes of the budget, beside the pages


def tokens_of(name, count):
    return long_prose(locate(name, progress=True).folder, count)


def sampling(name):
    """From the model's own logits to a piece of text."""
    tokenizer = TextFiles(locate(name, progress=True).folder).tokenizer
    prompt = np.array(tokens_of(name, 128), np.int32)
    with edgeattn.load(name) as model:
        rows = itertools.cycle(model.conversation().feed(prompt, all_logits=True))

    def by_sorting():
        logits = next(rows)
        order = np.argsort(-logits)
        totals = np.exp(logits[order] - logits[order[0]]).cumsum()
        return tokenizer.decode([order[totals.searchsorted(np.random.random() * 0.9 * totals[-1])]])

    def ours(**options):
        answer = Answer(prompt, settle(options, {}, ()), Detokenizer(tokenizer), None)
        return lambda: answer.add(next(rows))

    contenders = {
        "greedy": ours(),
        "top-p 0.9": ours(top_p=0.9),
        "top-p 0.9, temperature 0.7": ours(top_p=0.9, temperature=0.7),
        "top-p 0.9, top-k 40": ours(top_p=0.9, top_k=40),
        "top-p 0.9 by sorting, in NumPy": by_sorting,
    }
    print_header(["Sampling and detokenising", "ms a token"])
    for label, timing in interleaved(contenders, rounds=9).items():
        print_row([label, f"{timing.seconds * 1e3:.3f}"])


def overhead(name):
    """All that a token costs outside the one call into C, whose weights leave the processor's caches cold."""
    with edgeattn.load(name, backend="cpu") as model:
        kernels, calls = library.load(), []

        def timed(*arguments, run=kernels.cpu_run):
            begun = time.perf_counter()
            failure = run(*arguments)
            calls.append((begun, time.perf_counter()))
            return failure

        kernels.cpu_run = timed
        settings = {"greedy": {}, "top-p 0.9": {"top_p": 0.9, "seed": 0}}
        gaps, steps = ({label: [] for label in settings} for _ in range(2))
        for label, options in [*settings.items()] * ROUNDS:
            calls.clear()
            list(model.generate("Explain how a lighthouse works, in detail.", max_tokens=100, **options))
            gaps[label] += [begun - ended for (_, ended), (begun, _) in itertools.pairwise(calls)]
            steps[label] += [ended - begun for begun, ended in calls]
        print_header(["A real answer", "Between two steps, ms", "A step, ms"])
        for label in settings:
            print_row([label, *(f"{statistics.median(each[label]) * 1e3:.2f}" for each in (gaps, steps))])


def steps(name):
    """A step that decodes several sequences of 128 tokens, beside one that decodes one."""
    with edgeattn.load(name) as model:
        decoder, rng = model._scheduler.failover.decoder, np.random.default_rng(0)
        caches = [decoder.manager.new() for _ in range(8)]
        decoder.forward([(cache, rng.integers(1000, size=128)) for cache in caches])

        def step(count):
            decoder.forward([(cache, [5]) for cache in caches[:count]])
            for cache in caches[:count]:
                cache.truncate(128)

        timings = interleaved({count: partial(step, count) for count in (1, 2, 4, 8)}, rounds=25)
        print_header(["Sequences", "A step, ms", "To one"])
        for count, timing in timings.items():
            print_row([count, f"{timing.seconds * 1e3:.2f}", f"{timing.over(timings[1]):.2f}x"])


def start(name):
    def process(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    contenders = {
        "import edgeattn": process("-c", "import edgeattn"),
        "edgeattn --help": process("-m", "edgeattn", "--help"),
        "edgeattn run, one token": process("-m", "edgeattn", "run", name, QUESTION, "--max-tokens", "1"),
    }
    print_header(["Whole process", "Seconds"])
    for label, timing in interleaved(contenders).items():
        print_row([f"`{label}`", f"{timing.seconds:.2f}"])


def batch(name, rows=8, tokens=32):
    """Plain onnxruntime runs the same prompts in the usual loop, as rows of one length."""
    prompts = [f"{number}. Once upon a time, in a lighthouse by the sea, there" for number in range(rows)]
    model_files = SourceModel(locate(name, progress=True), None)
    ids = np.array([TextFiles(model_files.folder).tokenizer.encode(each, framed=True) for each in prompts])
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # while the other one runs
    options.intra_op_num_threads = performance_cores()
    session = onnxruntime.InferenceSession(str(model_files.onnx(None)[0]), options)
    pasts = {each.name: each.shape[1] for each in session.get_inputs() if each.name.startswith("past")}
    outputs = ["logits", *(each.replace("past_key_values", "present") for each in pasts)]

    def plain(new):
        past = {name: np.zeros((len(new), heads, 0, head_dim), np.float32) for name, heads in pasts.items()}
        for length in range(new.shape[1], new.shape[1] + tokens):
            feeds = {"input_ids": new, "attention_mask": np.ones((len(new), length), np.int64), **past}
            logits, *presents = session.run(outputs, feeds)
            new, past = logits[:, -1:].argmax(axis=-1), dict(zip(pasts, presents, strict=True))

    with edgeattn.load(name) as model:
        head_dim = model._scheduler.failover.decoder.manifest.attentions[0].head_dim
        settings = {"raw": True, "max_tokens": tokens, "temperature": 0}
        answers = [model.generate(each, **settings) for each in prompts]
        assert all("".join(each) and len(each.tokens) == tokens for each in answers), "an answer ends early"
        contenders = {
            "ours": lambda: (model.trim(), [list(model.generate(each, **settings)) for each in prompts]),
            "our batch": lambda: (model.trim(), model.generate_batch(prompts, **settings)),
            "theirs": lambda: [plain(row[None]) for row in ids],
            "their batch": lambda: plain(ids),
        }
        seconds = [each.seconds for each in interleaved(contenders, rounds=ROUNDS).values()]
    print_header([f"{rows} prompts, {tokens} tokens each", "One by one, s", "Together, s", "Gain"])
    for label, (alone, together) in {"edgeattn": seconds[:2], "onnxruntime": seconds[2:]}.items():
        print_row([label, f"{alone:.2f}", f"{together:.2f}", f"{alone / together:.2f}x"])


def resume(name):
    tokens = tokens_of(name, 4097)
    with edgeattn.load(name) as model, tempfile.TemporaryDirectory() as folder:
        path, prefills, resumes = Path(folder) / "chat", [], []
        for _ in range(ROUNDS):
            begun = time.perf_counter()
            conversation = model.conversation()
            conversation.feed(tokens[:-1])
            prefills.append(time.perf_counter() - begun)
            conversation.save(path)
            expected = conversation.feed(tokens[-1:])
            del conversation
            model.trim()

            begun = time.perf_counter()
            logits = model.resume(path).feed(tokens[-1:])
            resumes.append(time.perf_counter() - begun)
            assert np.array_equal(logits, expected)
            model.trim()
        prefill, resumed = statistics.median(prefills), statistics.median(resumes)
        print_header(["4,096 tokens: prefill, s", "Resume and one more token, s", "Ratio", "File, MiB"])
        print_row(
            [f"{prefill:.2f}", f"{resumed:.3f}", f"{prefill / resumed:.0f}x", path.stat().st_size >> 20]
        )


def slide(name, total=20_000, window=2000, turn=100):
    """Turns of `turn` tokens. Every few, a fresh conversation of `window` tokens scores the same turn."""
    tokens = tokens_of(name, total + 1)

    def loss(conversation, at):
        logits = conversation.feed(tokens[at : at + turn], all_logits=True)
        logits -= logits.max(axis=1, keepdims=True)
        wanted = logits[np.arange(turn), tokens[at + 1 : at + turn + 1]]
        return float((np.log(np.exp(logits, out=logits).sum(axis=1)) - wanted).mean())

    with edgeattn.load(name) as model:
        conversation = model.conversation()
        conversation.feed(tokens[:1])
        budget = model.cache_nbytes * window // 64 + SCRATCH
    losses, memory, seconds, computed = {}, {}, {False: [], True: []}, 0
    with edgeattn.load(name, budget=budget, on_full="slide") as model:
        conversation = model.conversation()
        for at in range(0, total, turn):
            begun = time.perf_counter()
            losses[at] = loss(conversation, at)
            seconds[conversation._sequence.computed - computed > turn].append(time.perf_counter() - begun)
            computed = conversation._sequence.computed
            memory[at + turn] = resident_mib()
        held = model.cache_nbytes
    scored = range(window + 2 * turn, total, 7 * turn)  # out of step with the slides
    with edgeattn.load(name) as model:
        fresh = []
        for at in scored:
            conversation = model.conversation()
            conversation.feed(tokens[at + turn - window : at])
            fresh.append(loss(conversation, at))

    ours, theirs = np.exp(np.mean([losses[at] for at in scored])), np.exp(np.mean(fresh))
    print_header(["Tokens scored", "Perplexity, sliding", "Fresh window", "Difference"])
    print_row([len(scored) * turn, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs - 1:+.1%}"])
    print_header(["Tokens", "Resident, MiB"])
    for at in range(total // 5, total + 1, total // 5):
        print_row([at, memory[at]])
    print_header(["Budget, MiB", "Cache, MiB", "Tokens computed", "Turn, s", "Turn with a slide, s"])
    times = [statistics.median(seconds[slid]) for slid in (False, True)]
    sizes = [f"{budget / 2**20:.1f}", f"{held / 2**20:.1f}", computed]
    print_row([*sizes, *(f"{each:.2f}" for each in times)])


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20


def main():
    parts = {part.__name__: part for part in (slide, sampling, overhead, steps, start, batch, resume)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print_setting("onnxruntime", "tokenizers", "numpy")
    for part in arguments.parts or parts:
        parts[part](arguments.model)


if __name__ == "__main__":
    main()
