"""Guesses at an answer's next tokens, from its own prompt and what it has written.

The guess is what followed the longest earlier occurrence of the latest tokens:

    ... the quick brown fox jumps over ...    ... saw the quick brown | fox jumps over
        +---- match ----+ +-- draft -+                +---- match ---+

Whether a guess was right shows with the next token, even if no step checked it. So the drafter learns for
nothing how often a match of each length goes on, and drafts only as far as that is likely to pay.
"""

from edgeattn.op import Array

MOST_DRAFTED = 15
_LONGEST_MATCH = 8  # a longer one says no more
_FIRST_CHANCES = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.92)  # that a match goes on, by its length
_FIRST_WEIGHT, _MOST_WEIGHT = 4, 24  # how many guesses a chance stands for
_ROW_COST = 0.25  # of each further token in a step, in steps; AVX2 is near this, and dot products cost less
_LONGEST_EDIT = 4  # tokens
_RESUMED = 6  # a copy that goes on after an edit counts as a match of this length
_LEAST_GAIN = 1.05
_CHARACTERS = 0x110000


class Drafter:
    """For one answer. It must be told of each token that is drawn."""

    def __init__(self, prompt: Array, *, rereads: bool) -> None:
        """`rereads`: a wrong guess makes the model read the right ones again, as with recurrent state."""
        self._rereads = rereads
        self._tokens: list[int] = prompt.tolist()
        self._text = "".join(map(chr, (prompt % _CHARACTERS).tolist()))
        """A character for each token, because a string is searched in C."""
        self._matched = self._next = 0
        """The last `_matched` tokens also stand before `_next`."""
        self._broken = (0, -_LONGEST_EDIT)
        """Where a long match last broke off: in the text that it copied, and in the copy."""
        self._chances = list(_FIRST_CHANCES)
        self._weights = [_FIRST_WEIGHT] * len(_FIRST_CHANCES)

    def add(self, token: int) -> None:
        self._tokens.append(token)
        self._text += chr(token % _CHARACTERS)
        if matched := self._matched:
            is_right = self._tokens[self._next] == token
            self._weights[matched] = weight = min(self._weights[matched] + 1, _MOST_WEIGHT)
            self._chances[matched] += (is_right - self._chances[matched]) / weight
            if is_right:
                self._matched, self._next = min(matched + 1, _LONGEST_MATCH), self._next + 1
                return
            if matched == _LONGEST_MATCH:
                self._broken = self._next, len(self._tokens) - 1
        self._find_match()
        self._resume_copy()

    def draft(self) -> list[int]:
        period = len(self._tokens) - self._next  # a repetition runs into its own draft
        return [self._tokens[self._next + index % period] for index in range(self._best_length())]

    def _best_length(self) -> int:
        """That which promises the most tokens for the step's cost."""
        best, best_rate = 0, _LEAST_GAIN
        chance = tokens = 1.0
        for length in range(1, MOST_DRAFTED + 1):
            chance *= self._chances[min(self._matched + length - 1, _LONGEST_MATCH)]
            if chance < _ROW_COST:
                break
            tokens += chance
            reread = tokens - chance * (length + 1) if self._rereads else 0
            rate = tokens / (1 + _ROW_COST * (length + reread))
            if length % 2 and rate > best_rate:  # matmuls take rows in pairs
                best, best_rate = length, rate
        return best

    def _resume_copy(self) -> None:
        """After an edit, a single token shows where the copy goes on."""
        text, (source, copy) = self._text, self._broken
        if self._matched < _RESUMED and len(text) - copy <= _LONGEST_EDIT:
            found = text.find(text[-1], source, min(source + _LONGEST_EDIT, copy))
            if found >= 0:
                self._matched, self._next = _RESUMED, found + 1

    def _find_match(self) -> None:
        """The latest of the longest."""
        text, self._matched = self._text, 0
        end = len(text) - 1
        for length in range(1, _LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                return
            self._matched, self._next = length, (end := start + length)
