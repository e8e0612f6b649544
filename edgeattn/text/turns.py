"""Put a conversation's turns through the chat template: the next one, or all of them again."""

from collections.abc import Sequence
from itertools import dropwhile

from edgeattn.errors import BadInput
from edgeattn.op import Array
from edgeattn.text.folder import TextFiles
from edgeattn.text.history import History, joined
from edgeattn.text.messages import is_continued
from edgeattn.text.template import NO_VARIABLES, Message, Variables


def next_prompt(files: TextFiles, history: History, new: Sequence[Message], variables: Variables) -> Array:
    """The tokens up to the start of the answer to `new`.

    Where the template allows, earlier answers stay as the model wrote them, though their text might tokenise
    otherwise.
    """
    turns = [turn for turn in history.turns if turn.messages]
    can_go_on = bool(turns) and is_continued(turns[-1].messages[-1]) and turns[-1].variables == variables
    if can_go_on:
        tokens, rest_stands = files.chat.next_turn(history.messages, new, variables)
        if rest_stands or _fed_between(history):
            return joined(history.tokens, tokens)
    if _fed_between(history):
        raise BadInput(
            "tokens were fed between this conversation's messages, so it cannot go on after a call to a "
            "tool, or with other tools or template_options: undo the feed"
        )
    return _whole(files, history, new, variables)


def rendered_again(files: TextFiles, old: History, *, keep_fed: bool) -> History:
    """The same messages in this model's template and tokens, a turn at a time so that each can be undone."""
    history = History(old.system)
    for turn, tokens in zip(old.turns, old.tokens_after_each_turn(), strict=True):
        if turn.messages:
            history = _with_turn(files, history, turn.messages, turn.variables)
        elif keep_fed:
            history = history.fed(tokens[turn.start :])
    return history


def history_of(files: TextFiles, system: str | None, messages: Sequence[Message]) -> History:
    """A turn ends with an answer to something."""
    history, start = History(system), 0
    for end, each in enumerate(messages, 1):
        if end == len(messages) or (each["role"] == "assistant" and end - start > 1):
            history, start = _with_turn(files, history, messages[start:end], NO_VARIABLES), end
    return history


def _with_turn(files: TextFiles, history: History, new: Sequence[Message], variables: Variables) -> History:
    *asked, last = new
    if asked and is_continued(last) and _fed_between(history):
        tokens = joined(next_prompt(files, history, asked, variables), files.chat.words(last["content"]))
    else:
        tokens = _whole(files, history, new, variables)
    return history.then(tokens, new, variables)


def _whole(files: TextFiles, history: History, new: Sequence[Message], variables: Variables) -> Array:
    """All of the messages, after any tokens that were fed before the first."""
    first = next((turn for turn in history.turns if turn.messages), None)
    fed = history.tokens if first is None else history.tokens[: first.start]
    tokens = files.chat.encode([*history.messages, *new], variables)
    if len(fed) and fed.tolist() == files.tokenizer.bos == tokens[: len(fed)]:
        tokens = tokens[len(fed) :]
    return joined(fed, tokens)


def _fed_between(history: History) -> bool:
    """The template knows nothing of tokens that were fed between its turns, and would lose them."""
    return not all(turn.messages for turn in dropwhile(lambda turn: not turn.messages, history.turns))
