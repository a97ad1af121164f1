"""A chat in ten lines: python samples/chat.py BUNDLE"""

import sys

from runtime import Model

model, messages = Model.load(sys.argv[1]), []
while question := input("> "):
    messages.append({"role": "user", "content": question})
    reply = model.chat(messages, temperature=0)
    for piece in reply:
        print(piece.text, end="", flush=True)
    print()
    messages.append(reply.message)
