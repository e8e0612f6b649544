"""How a model's makers want it to write. Each field means what it does in transformers' GenerationConfig."""

import logging
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput
from edgeattn.op import checks
from edgeattn.text.options import CHECKS, SAMPLING, Bias

_log = logging.getLogger("edgeattn")

_DEFAULT_TOP_K = 50
_DEFAULT_MAX_LENGTH = 20  # old releases of transformers wrote it into every config

NOT_APPLIED: dict[str, Any] = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_length": _DEFAULT_MAX_LENGTH,
    "max_time": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
"""Fields that change transformers' results and not ours, each with the value at which it changes nothing."""
OF_BEAMS: dict[str, Any] = {
    "diversity_penalty": 0,
    "early_stopping": False,
    "length_penalty": 1,
    "num_beam_groups": 1,
}
"""The same, but they count only with several beams."""


class GenerationConfig:
    """A field is checked when an answer needs it: a `top_k` of -1 does no harm to greedy decoding."""

    def __init__(self, path: Path, fields: Mapping[str, Any], context: int | None) -> None:
        self._path, self._context = path, context
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._warned = False

    @property
    def stop_tokens(self) -> list[int]:
        ends: list[int] = self._field("eos_token_id", _tokens, [])
        return ends

    def defaults(self, options: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
        """Fields of `Settings`, for an answer that was asked for with these options."""
        self._warn()
        given = {name for name, value in options.items() if value is not None}
        wanted = {"max_tokens": ("max_new_tokens", None), "repetition_penalty": ("repetition_penalty", 1)}
        greedy = "temperature" in given and not CHECKS["temperature"]("temperature", options["temperature"])
        if not greedy and (given & SAMPLING or self._field("do_sample", checks.flag, False)):
            usual = {"temperature": 1, "top_k": _DEFAULT_TOP_K, "top_p": 1, "min_p": 0}
            wanted |= {name: (name, value) for name, value in usual.items()}
            if self._fields.get("random_seed") != -1:  # onnxruntime-genai's word for none
                wanted["seed"] = ("random_seed", None)
        options_checks = CHECKS | {"top_p": _top_p}
        values = {
            name: self._field(field, options_checks[name], usual)
            for name, (field, usual) in wanted.items()
            if name not in given
        }
        return values | self._rules(vocab_size)

    def _rules(self, vocab_size: int) -> dict[str, Any]:
        """What no option replaces."""
        count = partial(checks.count, least=0)

        def tokens(name: str) -> tuple[int, ...]:
            return tuple(token for token in self._field(name, _tokens, []) if 0 <= token < vocab_size)

        ends = {(token,) for token in self.stop_tokens}
        bad_words = self._field("bad_words_ids", partial(_sequences, vocab_size), [])
        biases = self._field("sequence_bias", partial(_biases, vocab_size), {})
        biases |= {word: -math.inf for word in bad_words if word not in ends}
        return {
            "stop": self._field("stop_strings", CHECKS["stop"], ()),
            "biases": tuple(Bias(*each) for each in biases.items()),
            "no_repeat_ngram_size": self._field("no_repeat_ngram_size", count, 0),
            "min_new_tokens": self._field("min_new_tokens", count, 0),
            "min_length": 0 if "min_new_tokens" in self._fields else self._field("min_length", count, 0),
            "suppress_tokens": tokens("suppress_tokens"),
            "begin_suppress_tokens": tokens("begin_suppress_tokens"),
        }

    def _field(self, name: str, check: Callable[[str, Any], Any], default: Any) -> Any:
        try:
            return check(name, self._fields[name]) if name in self._fields else default
        except BadInput as error:
            raise BadInput(f"in {self._path}, {error}: correct the file") from None

    def _warn(self) -> None:
        if self._warned:
            return
        self._warned, fields = True, self._fields
        neutral = NOT_APPLIED | (OF_BEAMS if fields.get("num_beams", 1) != 1 else {})
        length = fields.get("max_length")
        if "max_new_tokens" in fields or (type(length) is int and length >= (self._context or math.inf)):
            del neutral["max_length"]
        if names := [name for name, value in neutral.items() if fields.get(name, value) != value]:
            _log.warning(
                f"{self._path} sets {', '.join(names)}, which edgeattn does not apply: "
                "answers may differ from transformers'"
            )


def _top_p(name: str, value: Any) -> Any:
    """transformers takes 0 for the likeliest token alone."""
    return CHECKS["top_p"](name, sys.float_info.min if value == 0 else value)


def _tokens(name: str, value: Any) -> list[int]:
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        raise BadInput(f"{name} must be token ids, not {value!r:.100}")
    return tokens


def _sequences(vocab_size: int, name: str, value: Any) -> list[tuple[int, ...]]:
    if not isinstance(value, list) or not all(isinstance(each, list) and each for each in value):
        raise BadInput(f"{name} must hold lists of token ids, not {value!r:.100}")
    token = partial(checks.count, f"a token of {name}", least=0, most=vocab_size - 1)
    return [tuple(map(token, each)) for each in value]


def _biases(vocab_size: int, name: str, value: Any) -> dict[tuple[int, ...], float]:
    if not isinstance(value, list) or not all(isinstance(each, list) and len(each) == 2 for each in value):
        raise BadInput(f"{name} must be a list of [token ids, bias], not {value!r:.100}")
    sequences = _sequences(vocab_size, name, [tokens for tokens, _ in value])
    biases = (bias if bias == -math.inf else checks.number(f"a bias of {name}", bias) for _, bias in value)
    return dict(zip(sequences, biases, strict=True))
