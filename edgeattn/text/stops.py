"""Stop strings, found in an answer as it comes.

A special token is left out of the answer's text, but a stop string may spell it, as in transformers:

    with special tokens    OK<|tool|>run      "K<|tool|>" stops after O
    shown                  OKrun              and so does "Kr"
"""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held: list[tuple[str, bool]] = []
        """Characters that may be the start of a stop string, and whether each is shown."""
        self.found = False

    def add(self, text: str, special: str, *, last: bool) -> str:
        """What can be shown, now that this text has come, and then this special token, if any."""
        held = [*self._held, *((each, True) for each in text), *((each, False) for each in special)]
        shown = [place for place, (_, is_shown) in enumerate(held) if is_shown]
        whole, begun = [], [len(held)]
        for places in (shown,) if len(shown) == len(held) else (shown, range(len(held))):
            view = "".join(held[place][0] for place in places)
            for stop in self._stops:
                if (start := view.find(stop)) >= 0:
                    whole.append(places[start])
                begun += (place for start, place in enumerate(places) if stop.startswith(view[start:]))
        self.found = bool(whole)
        end = min(whole) if whole else len(held) if last else min(begun)
        self._held = held[end:]
        return "".join(each for each, is_shown in held[:end] if is_shown)
