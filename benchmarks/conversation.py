"""Times the first token of the last turns of a long chat, with the state reused and from a cold start.

Odd turns paste a passage of Python's documentation, and even turns ask a short question.
"""

import statistics
from argparse import ArgumentParser
from pydoc_data.topics import topics
from time import perf_counter

from runtime import Message, Model
from runtime.errors import run_command
from runtime.reply import Reply
from runtime.terminal.options import add_model_options, describe_model, load_model, positive

WORDS = ["violin", "river", "bridge", "garden", "engine"]


def questions(model: Model, turns: int, tokens: int) -> list[str]:
    """The user's side of a chat whose passages add up to `tokens`."""
    text = model.tokenizer.encode(" ".join(" ".join(topics.values()).split()))
    size = -(-tokens // ((turns + 1) // 2))
    return [
        f"What is {WORDS[turn // 2 % len(WORDS)]}?"
        if turn % 2
        else f"Summarize: {model.tokenizer.decode(text[turn // 2 * size :][:size])}"
        for turn in range(turns)
    ]


def ask(model: Model, messages: list[Message]) -> tuple[Reply, float]:
    """Returns the reply and the seconds to its first token, templating and tokenizing included."""
    started = perf_counter()
    reply = model.chat(messages, max_tokens=24, temperature=0, think=False)
    preparing = perf_counter() - started
    reply.read()
    return reply, preparing + reply.first_token_seconds


def converse(model: Model, script: list[str]) -> list[tuple[list[Message], Reply, float]]:
    model.decoder.prefixes.clear()
    turns, messages = [], []
    for question in script:
        messages = [*messages, Message(role="user", content=question)]
        reply, seconds = ask(model, messages)
        turns.append((messages, reply, seconds))
        messages = [*messages, reply.message]
    return turns


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--turns", type=positive, default=20)
    parser.add_argument("--tokens", type=positive, default=4000, help="tokens of pasted text in the whole chat")
    parser.add_argument("--repeats", type=positive, default=3, help="times are medians over this many chats")
    parser.set_defaults(context=8192)
    arguments = parser.parse_args()
    model = load_model(arguments)
    script = questions(model, arguments.turns, arguments.tokens)
    chats = [converse(model, script) for _ in range(arguments.repeats)]

    print(describe_model(model), "\n")
    print("| turn | prompt tokens | processed | first token | from a cold start | sooner by | same reply |")
    print("|---" * 7 + "|")
    for turn in range(arguments.turns)[-2:]:
        messages, reply, _ = chats[0][turn]
        colds = []
        for _ in chats:
            model.decoder.prefixes.clear()
            again, seconds = ask(model, messages)
            colds.append(seconds)
        warm, cold = statistics.median(chat[turn][2] for chat in chats), statistics.median(colds)
        counts = f"{reply.prompt_tokens:,} | {reply.prompt_tokens - reply.reused:,}"
        same = "yes" if again.tokens == reply.tokens else "no"
        print(f"| {turn + 1} | {counts} | {warm:.3f} s | {cold:.2f} s | {cold / warm:.0f}x | {same} |")


if __name__ == "__main__":
    run_command(main)
