"""Threads and tasks share a model, and it can be closed."""

import asyncio
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import psutil
import pytest

from runtime import DeltaportError, Model
from tests.runtime.scripted import PATIENCE, scripted_model, user

SEEDED = {"max_tokens": 12, "seed": 1, "logit_bias": {256: -100, 258: -100}}
QUESTIONS = [[user(f"Question {number}?")] for number in range(6)]


@pytest.fixture(scope="module")
def model(random_bundle):
    return Model.load(random_bundle, "cpu", 256)


@pytest.fixture(scope="module")
def alone(model):
    return [model.chat(question, **SEEDED).read().content for question in QUESTIONS]


def elsewhere(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result(PATIENCE)


def begun(model, number=0, **options):
    next(reply := model.chat(QUESTIONS[number], **options))
    return reply


def endless_model():
    return scripted_model(lambda prompt: repeat("x") if "0?" in prompt else ["Done."], context=10**9)


def test_threads_get_the_replies_that_they_would_alone(model, alone):
    def work(number):
        tokens = list(model.generate([number], 4, temperature=0, ignore_stop=True))
        return model.chat(QUESTIONS[number], **SEEDED).read().content, tokens, model.logits([number, 1]).tobytes()

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(work, [*range(6)] * 3))
    assert found == [*map(work, range(6))] * 3
    assert [text for text, *_ in found[:6]] == alone


def test_tasks_in_one_thread_get_whole_replies(model, alone):
    async def read(reply):
        return "".join([piece.text async for piece in reply]), reply.finish

    async def ask(question):
        await asyncio.sleep(0)
        return await read(model.chat(question, **SEEDED))

    async def main():
        made_here = [read(model.chat(question, **SEEDED)) for question in QUESTIONS]
        return await asyncio.gather(*made_here, *map(ask, QUESTIONS))

    assert asyncio.run(main()) == [(text, "length") for text in alone] * 2


def test_a_reply_that_nobody_reads_blocks_no_one_and_stays_whole(model, alone):
    first = begun(model, **SEEDED)
    assert elsewhere(lambda: model.chat(QUESTIONS[1], **SEEDED).read().content) == alone[1]
    assert first.finish is None
    assert (first.read().content, first.finish) == (alone[0], "length")


def test_a_new_call_ends_the_reply_that_its_own_thread_was_reading(model, alone):
    first = begun(model, **SEEDED)
    assert model.chat(QUESTIONS[1], **SEEDED).read().content == alone[1]
    with pytest.raises(DeltaportError, match="newer call"):
        first.read()


def test_a_reply_that_was_handed_to_another_thread_outlives_its_makers_next_call(model, alone):
    first = begun(model, **SEEDED)
    elsewhere(lambda: next(first))
    assert model.chat(QUESTIONS[1], **SEEDED).read().content == alone[1]
    assert first.read().content == alone[0]


@pytest.mark.parametrize("how", ["dropped", "closed", "cancelled"])
def test_a_reply_that_is_not_wanted_is_not_finished(how):
    model, cancel = endless_model(), threading.Event()
    held = [begun(model, cancel=cancel)]
    {"dropped": held.clear, "closed": lambda: held[0].close(), "cancelled": cancel.set}[how]()
    assert elsewhere(lambda: model.chat(QUESTIONS[1]).read().content) == "Done."


def test_a_call_that_is_cancelled_while_it_waits_leaves_the_line():
    model, cancel = endless_model(), threading.Event()
    first = begun(model)
    cancel.set()
    assert elsewhere(lambda: model.chat(QUESTIONS[1], cancel=cancel).read().content) == ""
    assert next(first).text == "x"


def test_a_fault_goes_to_the_reader_of_the_reply_that_had_it():
    def script(prompt):
        yield "Done."
        if "0?" in prompt:
            raise DeltaportError("the GPU stopped")

    first = begun(model := scripted_model(script))
    assert elsewhere(lambda: model.chat(QUESTIONS[1]).read().content) == "Done."
    with pytest.raises(DeltaportError, match="GPU"):
        first.read()
    assert first.text == "Done."


@pytest.mark.parametrize("waits_for", ["the model", "something else"])
def test_the_loop_goes_on_during_a_step_and_a_cancelled_task_stops_its_reply(waits_for):
    reached, gate = threading.Event(), threading.Event()

    def script(prompt):
        yield "x"
        reached.set()
        assert gate.wait(PATIENCE)
        yield from repeat("x")

    async def read(reply):
        async for _ in reply:
            if waits_for == "something else":
                reached.set()
                await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(read(reply))
        await asyncio.to_thread(reached.wait, PATIENCE)
        task.cancel()
        await asyncio.wait([task])

    reply = (model := scripted_model(script)).chat(QUESTIONS[0])
    asyncio.run(main())
    gate.set()
    assert model.decoder.generations[0].closed.wait(PATIENCE)
    assert (reply.read().content, reply.finish) == ("x", None)


def test_closing_gives_everything_back_while_replies_are_still_held(random_bundle, tmp_path):
    folder = Path(shutil.copytree(random_bundle, tmp_path / "bundle")).resolve()
    with Model.load(folder, "cpu", 256) as model:
        (finished := model.chat(QUESTIONS[0], logprobs=True, **SEEDED)).read()
        unread, unfinished = model.generate([1], 3), begun(model, **SEEDED)
        parts = [weakref.ref(part) for part in (model.decoder, model.decoder.runner, model.decoder.runner.device)]
    assert [part() for part in parts] == [None] * 3
    assert not [file for file in psutil.Process().open_files() if Path(file.path).parent == folder]
    assert finished.finish == "length"
    for call in (unfinished.read, unread.__next__, lambda: model.chat(QUESTIONS[0]), lambda: model.logits([1])):
        with pytest.raises(DeltaportError, match="closed"):
            call()
    model.close()
