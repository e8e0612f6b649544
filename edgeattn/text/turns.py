"""Put a conversation's turns through the chat template: the next one, or all of them again."""

from collections.abc import Sequence
from itertools import dropwhile

from edgeattn.op import Array
from edgeattn.text.folder import TextFiles
from edgeattn.text.history import History, joined
from edgeattn.text.template import Message


def next_prompt(files: TextFiles, history: History, new: Sequence[Message], *, anew: bool = False) -> Array:
    """The tokens up to the start of the answer to `new`.

    Unless `anew`, earlier answers stay as the model wrote them, though their text might tokenise otherwise.
    """
    messages = [*history.messages, *new]
    turns = list(dropwhile(lambda turn: not turn.messages, history.turns))
    # The template knows nothing of tokens that were fed between its turns, and would lose them.
    fed_between = not all(turn.messages for turn in turns)
    if fed_between or (turns and not anew):
        tokens, rest_stands = files.chat.next_turn(messages[:-1], messages[-1])
        if rest_stands or fed_between:
            return joined(history.tokens, tokens)
    fed = history.tokens[: turns[0].start] if turns else history.tokens
    tokens = files.chat.encode(messages)
    if len(fed) and fed.tolist() == files.tokenizer.bos == tokens[: len(fed)]:
        tokens = tokens[len(fed) :]
    return joined(fed, tokens)


def rendered_again(files: TextFiles, old: History, *, keep_fed: bool) -> History:
    """The same messages in this model's template and tokens, a turn at a time so that each can be undone."""
    history = History(old.system)
    for turn, tokens in zip(old.turns, old.tokens_after_each_turn(), strict=True):
        if not turn.messages:
            if keep_fed:
                history = history.fed(tokens[turn.start :])
        elif turn.messages[-1]["role"] == "assistant":
            *asked, answer = turn.messages
            prompt = next_prompt(files, history, asked, anew=True)
            history = history.then(joined(prompt, files.chat.words(answer["content"])), turn.messages)
        else:
            history = history.then(next_prompt(files, history, turn.messages, anew=True), turn.messages)
    return history
