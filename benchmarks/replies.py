"""The share of 200 greedy chat replies whose first 32 tokens are the float model's, which KL does not show.

    python -m benchmarks.replies MODEL BUNDLE [BUNDLE ...] [--gguf FILE ... --llama-completion PROGRAM]

The questions are model-written: each of 10 forms on each of 20 topics. The float model runs in transformers.
"""

import argparse
from itertools import batched
from pathlib import Path

import torch
import transformers

from benchmarks.llama_files import run_quietly
from export.build import model_bytes
from runtime import Model

TOKENS = 32
FORMS = (
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "List three surprising facts about {}.",
    "What is the history of {}?",
    "Write a quiz question about {}, with its answer.",
    "Why do people care about {}?",
    "Begin a story that involves {}.",
    "What do beginners get wrong about {}?",
    "Write an email that invites a colleague to a talk on {}.",
    "How could I learn more about {}?",
)
TOPICS = (
    "volcanoes, chess, the stock market, sourdough bread, black holes, jazz, vaccines, recursion, the Silk Road, "
    "honeybees, electric cars, democracy, origami, sleep, coral reefs, cryptography, marathons, coffee, opera, deserts"
)


def float_replies(checkpoint: str, prompts: list[str]) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    model, replies = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32), []
    for some in batched(prompts, 50, strict=False):
        inputs = tokenizer(list(some), add_special_tokens=False, padding=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[:, inputs.input_ids.shape[1] :]
        replies += tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return replies


def llama_cpp_reply(program: str, file: Path, prompt: str, threads: int) -> str:
    options = f"-n {TOKENS} -c 256 -t {threads} --temp 0 -no-cnv --no-display-prompt --no-escape --no-warmup"
    return run_quietly(program, "-m", file, "-p", prompt, *options.split()).partition(" [end of text]")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub name")
    parser.add_argument("bundles", metavar="BUNDLE", type=Path, nargs="+")
    parser.add_argument("--gguf", metavar="FILE", type=Path, nargs="+", default=[])
    parser.add_argument("--llama-completion", metavar="PROGRAM", default="llama-completion")
    options, threads = parser.parse_args(), torch.get_num_threads()
    chats = [[{"role": "user", "content": form.format(topic)}] for form in FORMS for topic in TOPICS.split(", ")]
    template = transformers.AutoTokenizer.from_pretrained(options.model).apply_chat_template
    prompts = template(chats, tokenize=False, add_generation_prompt=True)
    expected = float_replies(options.model, prompts)

    def report(file: Path, nbytes: int, replies: list[str]) -> None:
        equal = sum(ours.strip() == theirs.strip() for ours, theirs in zip(replies, expected, strict=True))
        print(f"| {file.name} | {nbytes / 1e6:.1f} | {equal / len(expected):.1%} |", flush=True)

    print("| model | MB | equal replies |\n|---|---|---|")
    for folder in options.bundles:
        with Model.load(folder, "cpu", context=256, threads=threads) as model:
            replies = [model.chat(chat, TOKENS, temperature=0).read().content for chat in chats]
            report(folder, model_bytes(model.bundle), replies)
    for file in options.gguf:
        replies = [llama_cpp_reply(options.llama_completion, file, prompt, threads) for prompt in prompts]
        report(file, file.stat().st_size, replies)


if __name__ == "__main__":
    main()
