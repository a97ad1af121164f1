"""Measures resident memory where no other test has been.

In the tests' own process it moves by many megabytes without an allocation, as the system fills or takes back the pages
of a heap that earlier tests have left.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import psutil

from runtime.generation.sampling import Sampling
from tests.programs import open_program, random_tokens


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def sizes_after_conversations(bundle, count):
    decoder, sizes = open_program(bundle, "cpu", speculate=True, budget=2**20), []
    for conversation in range(count):
        prompt = random_tokens(5 + conversation * 37 % 200, conversation)
        list(decoder.generate(prompt, Sampling(temperature=0), 100, marks={3}))
        sizes.append(psutil.Process().memory_info().rss)
    return sizes
