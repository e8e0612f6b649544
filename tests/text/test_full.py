"""Budgets, memory that runs out, and devices that get lost."""

import json
import subprocess
import sys

import numpy as np
import pytest

import edgeattn
from chatmodels import say, write_chat_model
from edgeattn.plugin import HostAllocator, registry
from edgeattn.plugin.reference import edgeattn_backends
from edgeattn.plugin.simple import HostPool
from edgeattn.text.folder import TextFiles
from support import missing

TOKENS = np.random.default_rng(0).integers(0, 256, 700).tolist()
PAGE = 64 * 2 * 2 * 2 * 16 * 4  # bytes: tokens, layers, keys and values, heads, dim, float32


class Scarce(HostAllocator):
    """Refuses what passes `limit` bytes, and everything from allocation number `fails_from` on."""

    def __init__(self, limit=2**40):
        self.limit, self.fails_from, self.count, self.held = limit, 2**40, 0, 0

    def allocate(self, nbytes, place):
        self.count += 1
        if self.count > self.fails_from or self.held + nbytes > self.limit:
            raise edgeattn.OutOfMemory("there is no more")
        self.held += nbytes
        return super().allocate(nbytes, place)

    def free(self, block):
        self.held -= block.nbytes


class FakeGpu:
    """A backend that `auto` prefers. Its device takes `room` pages, and is lost after `steps` calls."""

    name, interface, priority = "gpu", 1, 1000

    def __init__(self):
        (self._host,) = edgeattn_backends()
        self.probe, self.declines = self._host.probe, self._host.declines
        self.steps = self.room = self.widest = 10**9

    def pool(self, layout, allocator, target):
        gpu = self

        class FakeGpuPool(HostPool):
            def resize(self, pages):
                allocator.free(allocator.allocate(1, "device"))
                if pages > gpu.room:
                    raise edgeattn.OutOfMemory("the device is full")
                super().resize(pages)

            def read(self, layer, pages):
                if gpu.steps < 0 and len(pages):
                    raise edgeattn.DeviceLost("the device was reset")
                return super().read(layer, pages)

            def attend(self, plan, *arguments):
                gpu.steps -= 1
                if gpu.steps < 0:
                    raise edgeattn.DeviceLost("the device was reset")
                if plan.queries > gpu.widest:
                    raise edgeattn.OutOfMemory("no room for scratch")
                return super().attend(plan, *arguments)

        return FakeGpuPool(self._host, layout, allocator)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setitem(registry.registry().backends, "gpu", FakeGpu())
    return registry.registry().backends["gpu"]


def test_a_full_budget_says_what_was_needed_and_the_conversation_stands(load):
    model = load(budget=2 * PAGE, backend="reference")
    conversation = model.conversation()
    say(conversation, "One")
    before = conversation.tokens, conversation.messages
    with pytest.raises(edgeattn.OutOfMemory, match=r"need 96.0 KiB of cache.*budget of 64.0 KiB.*slide"):
        say(conversation, "x" * 100)
    with pytest.raises(edgeattn.OutOfMemory, match="129 tokens need"):
        say(conversation, "Two", max_tokens=200, temperature=0)
    with pytest.raises(edgeattn.OutOfMemory):
        list(conversation.retry(max_tokens=200))
    assert (conversation.tokens, conversation.messages) == before
    roomy = load().conversation()
    say(roomy, "One")
    assert say(conversation, "Two") == say(roomy, "Two")


def test_prefixes_that_no_one_holds_make_room_and_conversations_do_not(load):
    model = load(budget=3 * PAGE, backend="reference")
    for letter in "xyz":
        list(model.generate(letter * 150, max_tokens=2))
    first, second = model.conversation(), model.conversation()
    first.feed(TOKENS[:100])
    with pytest.raises(edgeattn.OutOfMemory, match="100 tokens need"):
        second.feed(TOKENS[100:200])
    first.feed(TOKENS[100:190])
    del first
    second.feed(TOKENS[100:200])


def test_a_prompt_is_read_in_smaller_slices_when_scratch_is_short(load, plain, gpu):
    gpu.widest, model = 20, load()
    logits = model.conversation().feed(TOKENS[:200], all_logits=True)
    np.testing.assert_allclose(logits, plain(TOKENS[:200]), atol=1e-3)
    np.testing.assert_allclose(model.conversation().feed(TOKENS[1:200]), plain(TOKENS[1:200])[-1], atol=1e-3)
    assert model.report.backend == "gpu"


def test_a_turn_survives_memory_running_out_at_every_allocation(load):
    def chat(fails_after):
        allocator = Scarce()
        with load(kv="int8", allocator=allocator) as model:
            conversation = model.conversation()
            say(conversation, "One")
            before, allocator.fails_from = conversation.tokens, allocator.count + fails_after
            try:
                return say(conversation, "x" * 150, max_tokens=80), False
            except edgeattn.OutOfMemory:
                assert conversation.tokens == before
                allocator.fails_from = 2**40
                return say(conversation, "x" * 150, max_tokens=80), True
            finally:
                model.close()
                assert allocator.held == 0

    results = [chat(0)]
    while results[-1][1]:
        results.append(chat(len(results)))
    assert len(results) > 3
    assert {text for text, _ in results} == {results[-1][0]}


@pytest.mark.parametrize("fault", ["steps", "room"])
def test_auto_finishes_the_answer_on_the_next_backend(load, gpu, caplog, fault):
    def chat(model, third_turn=lambda: None):
        conversation, other = model.conversation(), model.conversation()
        answers = [say(other, "Aside"), say(conversation, "One"), say(conversation, "Two")]
        third_turn()
        return [*answers, say(conversation, "Three", max_tokens=99), say(other, "More")]

    model = load()
    assert model.report.backend == "gpu"
    assert chat(model, lambda: setattr(gpu, fault, 3)) == chat(load(backend="reference"))
    assert model.report.backend != "gpu"
    assert [record.message.startswith("moving from backend gpu") for record in caplog.records] == [True]


@pytest.mark.parametrize("kind", [edgeattn.DeviceLost, edgeattn.OutOfMemory, edgeattn.Unsupported])
def test_auto_loads_on_the_next_backend_when_a_device_fails_at_once(load, gpu, caplog, kind):
    def pool(layout, allocator, target):
        allocator.free(allocator.allocate(1, "device"))
        raise kind("the device gave up")

    gpu.pool, allocator = pool, Scarce()
    with pytest.raises(kind, match="the device gave up"):
        load(backend="gpu")
    with load(allocator=allocator) as model:
        name = model.report.backend
        assert say(model.conversation(), "One") == say(load(backend="reference").conversation(), "One")
    assert caplog.messages == [f"moving from backend gpu to {name}, because the device gave up"]
    assert allocator.held == 0


def test_a_batch_outlives_its_device(load, gpu):
    prompts = ["one", "two", "three"]
    expected = load().generate_batch(prompts, max_tokens=9)
    gpu.steps = 7
    assert load().generate_batch(prompts, max_tokens=9) == expected


def test_a_backend_that_was_named_is_not_left_and_its_conversation_can_be_saved(load, gpu, tmp_path):
    conversation = load(backend="gpu").conversation()
    say(conversation, "One")
    before, gpu.steps = conversation.tokens, 5
    with pytest.raises(edgeattn.DeviceLost):
        say(conversation, "Two")
    conversation.save(tmp_path / "chat")
    assert conversation.tokens == load(backend="reference").resume(tmp_path / "chat").tokens == before


@pytest.mark.parametrize("bound", ["budget", "context", "system"])
def test_a_slide_sees_exactly_the_first_tokens_and_the_latest(load, plain, tmp_path, bound):
    folder = write_chat_model(tmp_path, max_position_embeddings=128 if bound == "context" else 512)
    options = {"budget": {"budget": 2 * PAGE}, "context": {}, "system": {"allocator": Scarce(2 * PAGE)}}[
        bound
    ]
    model = load(folder, on_full="slide", backend="reference", **options)
    conversation = model.conversation()
    logits = np.concatenate(
        [conversation.feed(TOKENS[at : at + 100], all_logits=True) for at in range(0, 700, 100)]
    )
    assert model.cache_nbytes <= 2 * PAGE
    np.testing.assert_allclose(logits[:128], plain(TOKENS[:128], folder), atol=1e-3)
    for end in (129, 176, 177, 700):
        fresh = (plain(TOKENS[:32] + TOKENS[end - latest : end], folder)[-1] for latest in range(96, 47, -1))
        assert any(np.allclose(logits[end - 1], each, atol=1e-3) for each in fresh)
    conversation.undo()
    np.testing.assert_allclose(conversation.feed(TOKENS[600:]), logits[-1], atol=1e-3)


def test_a_chat_slides_within_a_budget_that_also_holds_scratch(load, caplog):
    allocator = Scarce()
    conversation = load(budget="400k", on_full="SLIDE", allocator=allocator).conversation(system="Be brief.")
    for number in range(30):
        say(conversation, f"{number} {'word ' * 15}")
        assert allocator.held <= 400 * 1024
    assert len(conversation) > 3000
    assert len(caplog.records) == 1


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("spare", [0, 5000, 12000])
def test_a_budget_slides_at_one_place_however_the_tokens_come(load, tmp_path, family, spare):
    folder, tokens = write_chat_model(tmp_path, family), TOKENS[:330]

    def sliding(**options):
        return load(folder, backend="cpu", budget=4 * PAGE + spare, on_full="slide", **options)

    model = sliding(threads=1)
    expected = model.conversation().feed(tokens, all_logits=True)
    for other in (model, sliding(threads=3), sliding(prefill_size=16)):
        np.testing.assert_array_equal(other.conversation().feed(tokens), expected[-1])
    conversation = model.conversation()
    np.testing.assert_array_equal([conversation.feed([each]) for each in tokens], expected)
    assert conversation._sequence.dropped
    assert conversation._sequence.limit is None  # memory never ran out for a lone token
    conversation.close()

    options = {"raw": True, "max_tokens": 60, "seed": 1, "temperature": 1.0}
    first, second = ("".join(model.generate("x" * 180, **options)) for _ in range(2))
    assert [second, *model.generate_batch(["x" * 180] * 2, **options)] == [first] * 3


def test_a_trim_frees_a_prompts_working_memory_though_every_page_stays(load):
    allocator = Scarce()
    model = load(backend="cpu", allocator=allocator)
    conversation = model.conversation()
    conversation.feed(TOKENS[:100])
    assert allocator.held > model.cache_nbytes == 2 * PAGE
    model.trim()
    assert allocator.held == model.cache_nbytes == 2 * PAGE


def test_the_count_of_dropped_tokens_is_what_the_model_did_not_see(load, plain, folder, caplog):
    model, prompt = load(on_full="slide"), "".join(f"{number} " for number in range(600))
    tokens = TextFiles(folder).tokenizer.encode(prompt, framed=True)
    answer = model.generate(prompt, raw=True, max_tokens=1)
    list(answer)
    dropped = answer.stats.dropped_tokens
    assert answer.stats.prefilled_tokens == len(tokens) - dropped <= 512
    assert answer.tokens == [plain(tokens[:64] + tokens[64 + dropped :])[-1].argmax()]
    model.generate_batch([prompt, "short", prompt], raw=True, max_tokens=3)
    assert [f"dropped {dropped} of {len(tokens)} tokens" in each for each in caplog.messages] == [True] * 3


def test_a_conversation_counts_what_it_dropped_and_warns_again_of_a_long_message(load, caplog):
    conversation = load(on_full="slide").conversation()

    def dropped(text):
        answer = conversation.send(text, max_tokens=2)
        list(answer)
        return answer.stats.dropped_tokens

    counts = [dropped("x" * length) for length in (400, 100, 200, 3000)]
    assert counts[:3] == [0, 224, 448]  # halves of the 512 - 64 after the head
    assert 0 < len(conversation) - counts[3] <= 513
    assert [each.split()[7] for each in caplog.messages] == ["224", str(counts[3])]
    for _ in range(4):
        conversation.undo()
    assert dropped("x") == 0


@pytest.mark.parametrize(
    ("bound", "length", "advised"),
    [
        ("context", 600, True),
        ("context", 2400, False),
        ("context", 10**5, False),
        ("budget", 140, True),
        ("budget", 400, False),
        ("budget", 600, False),
        ("system", 140, True),
        ("system", 400, False),
    ],
)
def test_sliding_is_advised_only_where_it_keeps_most_of_the_prompt(load, bound, length, advised):
    options = {"budget": {"budget": 2 * PAGE}, "context": {}, "system": {"allocator": Scarce(2 * PAGE)}}
    with pytest.raises(edgeattn.Error, match="tokens") as error:
        list(load(backend="reference", **options[bound]).generate("x" * length, raw=True))
    assert ("slide" in str(error.value)) == advised


_EXHAUST = """
import json, resource, sys
import edgeattn
from edgeattn.decode.decoder import Decoder

refusals = []

def forward(*arguments, forward=Decoder.forward, **options):
    try:
        return forward(*arguments, **options)
    except edgeattn.OutOfMemory as refusal:
        refusals.append(str(refusal))
        raise

Decoder.forward = forward
folder, weights, spare_mib, count = *sys.argv[1:3], *map(int, sys.argv[3:])
model = edgeattn.load(folder, kv="float32", weights=weights, threads=1, prefill_size=1024)
conversation = model.conversation()
conversation.feed([1, 2, 3])
with open("/proc/self/statm") as statm:
    mapped = int(statm.read().split()[0]) * resource.getpagesize()
before = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**20 * spare_mib, before[1]))
try:
    logits, error = conversation.feed([5] * count), None
except edgeattn.OutOfMemory as refusal:
    logits, error = None, str(refusal)
resource.setrlimit(resource.RLIMIT_AS, before)
tokens = conversation.tokens
if error:
    logits = conversation.feed([5] * 600)
print(json.dumps([bool(refusals), error, tokens, logits.tolist()]))
"""


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """600 tokens take 5 MiB of cache, and several times that in onnxruntime."""
    sizes = {"head_dim": 128, "num_key_value_heads": 4, "intermediate_size": 8192}
    return write_chat_model(tmp_path_factory.mktemp("wide"), max_position_embeddings=2**15, **sizes)


def exhaust(folder, spare_mib, count, weights="float32"):
    """Feeds `count` tokens with that much address space to spare, and 600 with no limit if that fails."""
    if sys.platform != "linux":
        missing("the address space is measured through /proc")
    command = [sys.executable, "-c", _EXHAUST, folder, weights, str(spare_mib), str(count)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (child.returncode, child.stderr) == (0, "")
    return json.loads(child.stdout)


@pytest.mark.parametrize("spare_mib", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_real_exhaustion_is_out_of_memory_and_loses_nothing(wide, plain, spare_mib):
    refusals, error, tokens, logits = exhaust(wide, spare_mib, 30000)
    assert (refusals, "30003 tokens need" in error, tokens) == (True, True, [1, 2, 3])
    np.testing.assert_allclose(logits, plain([1, 2, 3] + [5] * 600, wide)[-1], atol=1e-3)


def test_a_prompt_is_read_in_smaller_slices_when_the_system_refuses_its_activations(wide, plain):
    refusals, error, tokens, logits = exhaust(wide, 24, 600)
    assert (refusals, error, tokens) == (True, None, [1, 2, 3] + [5] * 600)
    np.testing.assert_allclose(logits, plain(tokens, wide)[-1], atol=1e-3)
