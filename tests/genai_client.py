"""Chats through stock onnxruntime-genai: python genai_client.py FOLDER REPORT.npz OPTIONS QUESTION...

It is a process of its own, because genai loads a second ONNX Runtime, which must not share our WebGPU plug-in.
OPTIONS is JSON: `webgpu` has that provider's options, and the rest are options of the search.
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime_genai as og

REPLY_TOKENS = 10


def load(folder, webgpu):
    config = og.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    if webgpu is not None:
        import onnxruntime_ep_webgpu as plugin

        og.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
        config.append_provider("webgpu")
        for name, value in webgpu.items():
            config.set_provider_option("webgpu", name, value)
    return og.Model(config)


def chat(folder, options, questions):
    """Each turn continues the generator. Returns all tokens, and the logits that followed some of them."""
    model = load(folder, options.pop("webgpu", None))
    tokenizer, parameters = og.Tokenizer(model), og.GeneratorParams(model)
    parameters.set_search_options(**{"do_sample": False, "max_length": 512} | options)
    generator, tokens, prompts, replies, logits = og.Generator(model, parameters), [], [], [], {}
    for question in questions:
        text = tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": question}]))
        text += "\n</think>\n\n" * text.endswith("<think>\n")
        if replies:  # this closes the last reply, and leaves out the system prompt
            text = "<|im_end|>\n" + text[text.index("<|im_start|>user") :]
        prompts.append(tokenizer.encode(text).tolist())
        generator.append_tokens(prompts[-1])
        start = generator.token_count()
        while not generator.is_done() and generator.token_count() < start + REPLY_TOKENS:
            logits[generator.token_count() - 1] = generator.get_logits().ravel().copy()
            generator.generate_next_token()
        if not generator.is_done():  # or genai misreads the next turn, with its own builder's models too
            generator.get_logits()
        tokens = generator.get_sequence(0)
        replies.append(tokenizer.decode(tokens[start:]).strip())
    return {
        "device": model.device_type,
        "prompt": prompts[0],
        "tokens": tokens,
        "replies": replies,
        "positions": list(logits),
        "logits": list(logits.values()),
    }


if __name__ == "__main__":
    folder, report, options, *questions = sys.argv[1:]
    og.disable_telemetry_events()
    np.savez(report, **chat(folder, json.loads(options), questions))
