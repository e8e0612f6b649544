"""Run a decoder's graph on plain onnxruntime, and its checkpoint on transformers."""

import numpy as np
import onnxruntime

import support


def plain_logits(graph, ids, slices=None):
    """(batch, tokens) -> (batch, tokens, vocab). `slices` counts the tokens of each call, over one cache."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    inputs = {value.name: value.shape for value in session.get_inputs()}
    past = {
        name: np.zeros([len(ids), *(size if isinstance(size, int) else 0 for size in shape[1:])], np.float32)
        for name, shape in inputs.items()
        if name.startswith("past")
    }
    outputs = ["logits", *(f"present.{name.partition('.')[2]}" for name in past)]
    pieces, seen = [], 0
    for count in slices or [ids.shape[1]]:
        mask = np.ones((len(ids), seen + count), np.int64)
        feeds = {"input_ids": ids[:, seen : seen + count], "attention_mask": mask, **past}
        if "position_ids" in inputs:
            feeds["position_ids"] = mask.cumsum(axis=1)[:, seen:] - 1
        logits, *present = session.run(outputs, feeds)
        past, seen = dict(zip(past, present, strict=True)), seen + count
        pieces.append(logits)
    return np.concatenate(pieces, axis=1)


def transformers():
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError:
        support.missing("torch and transformers are not installed: they are the `compare` extra")
    return transformers


def torch_model(folder):
    return transformers().AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager"
    )


def torch_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.from_numpy(ids)).logits.numpy()
