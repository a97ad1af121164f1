"""Asks questions about a document, which the model reads only once.

python samples/long_document.py BUNDLE DOCUMENT.txt "First question?" "Second question?"
"""

import sys
from pathlib import Path

from runtime import Model

bundle, document, *questions = sys.argv[1:]
model = Model.load(bundle, context=8192)
system = {"role": "system", "content": "Answer from this document.\n\n" + Path(document).read_text("utf-8-sig")}

for question in questions:
    # Each question is a chat of its own. They share the system prompt, so the state after it is reused.
    reply = model.chat([system, {"role": "user", "content": question}], max_tokens=200, temperature=0)
    print(question, reply.read().content, sep="\n")
    print(f"[{reply.reused} of {reply.prompt_tokens} tokens reused, first after {reply.first_token_seconds:.2f} s]\n")
