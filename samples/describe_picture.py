"""Describes a picture, and answers a question about it: python samples/describe_picture.py BUNDLE PICTURE QUESTION"""

import sys

from runtime import Conversation, Model

bundle, picture, question = sys.argv[1:]
chat = Conversation(Model.load(bundle), max_tokens=200, temperature=0)
for text, images in (("Describe this picture.", [picture]), (question, [])):
    with chat.ask(text, images) as reply:
        print(reply.read().content)
    print(f"[{reply.reused} of {reply.prompt_tokens} tokens reused]")
