"""Decoders that count their own positions, against onnxruntime on the original graph."""

import numpy as np
import onnxruntime
import pytest

import edgeattn
from counting import POSITIONS, write_decoder
from edgeattn.graph.decoder import fuse

SUMS = "sums = CumSum (mask, one)"
NEW = "Slice (all, pasts, end, second, second)"
COUNTED = {
    "OPT": f"{SUMS}  a = Mul (sums, mask)  all = Sub (a, one)  b = {NEW}  at = Add (b, two)",
    "BioGPT": "a = Range (zero, count, one)  b = Add (a, past)  c = Unsqueeze (b, start)  at = Add (c, two)",
    "padding filled": f"""{SUMS}  a = Sub (sums, one)  b = Equal (mask, zero)
        all = Where (b, one, a)  at = {NEW}""",
    "clamped": f"{SUMS}  a = Sub (sums, one)  all = Clip (a, zero)  at = {NEW}",
    "cut before the subtraction": f"all = CumSum (mask, one)  a = {NEW}  at = Sub (a, one)",
    "cut from the end": f"{SUMS}  a = Sub (start, counts)  at = Slice (sums, a, end, last)",
    "in floats": f"""a = Cast <to = 1> (mask)  b = CumSum (a, one)  all = Sub (b, unit)  c = {NEW}
        at = Cast <to = 7> (c)""",
    "a mask of its own": f"""a = Shape (mask)  b = ConstantOfShape <value = int64[1] {{1}}> (a)
        all = CumSum (b, one)  at = {NEW}""",
}
NEAR_MISSES = {
    "reversed": f"all = CumSum <reverse = 1> (mask, one)  at = {NEW}",
    "exclusive": f"all = CumSum <exclusive = 1> (mask, one)  at = {NEW}",
    "along the batch": f"all = CumSum (mask, zero)  at = {NEW}",
    "doubled": f"{SUMS}  all = Add (sums, sums)  at = {NEW}",
    "the first ones": f"{SUMS}  at = Slice (sums, start, counts, second)",
    "clamped higher": f"{SUMS}  all = Max (sums, three)  at = {NEW}",
    "clamped from above": f'{SUMS}  all = Clip (sums, "", one)  at = {NEW}',
    "tokens filled": f"{SUMS}  a = Equal (mask, one)  all = Where (a, one, sums)  at = {NEW}",
    "from 0 in each step": "a = Range (zero, count, one)  at = Unsqueeze (a, start)",
}


def assert_as_onnxruntime(path):
    session = onnxruntime.InferenceSession(path)
    keys = values = np.zeros((1, 2, 0, 16), np.float32)
    with edgeattn.load(path, backend="cpu", kv="float32", threads=1) as model:
        conversation = model.conversation()
        for ids in ([3, 9, 4, 7, 20], [11], [5, 6, 30]):
            mask = np.ones((1, keys.shape[2] + len(ids)), np.int64)
            past = {"past_key_values.0.key": keys, "past_key_values.0.value": values}
            logits, keys, values = session.run(None, {"input_ids": [ids], "attention_mask": mask} | past)
            np.testing.assert_allclose(conversation.feed(ids, all_logits=True), logits[0], atol=1e-4)


@pytest.mark.parametrize("form", COUNTED)
def test_a_decoder_that_counts_its_positions_gets_feeds_and_batches(form, tmp_path):
    path = write_decoder(tmp_path, COUNTED[form])
    generation = fuse(path).manifest.generation
    assert generation.feeds is not None and generation.mixes_sequences
    assert_as_onnxruntime(path)


@pytest.mark.parametrize("form", NEAR_MISSES)
def test_other_counts_keep_their_values(form, tmp_path):
    assert_as_onnxruntime(write_decoder(tmp_path, NEAR_MISSES[form]))


@pytest.mark.parametrize(("form", "spare"), [("OPT", 0), ("BioGPT", 0), ("cut before the subtraction", 2)])
def test_the_context_ends_with_the_table_of_positions(form, spare, tmp_path):
    assert fuse(write_decoder(tmp_path, COUNTED[form])).manifest.context_length == POSITIONS + spare
