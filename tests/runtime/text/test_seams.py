"""A chat's later prompts are cut where its earlier ones were, so that a repeatable reply can resume there."""

from tests.runtime.scripted import TEMPLATE, make_tokenizer, user


def check(template):
    tokenizer, chat, earlier = make_tokenizer(template), [{"role": "system", "content": "Be brief."}], None
    for question in ("One", "Some words. " * 100 + "\n\nWhy?", "Three", "Four"):
        prompt = tokenizer.chat_prompt([*chat, user(question)], 10**5)
        if earlier:
            assert prompt.cuts[: len(earlier.cuts)] == earlier.cuts
            assert prompt.tokens[: earlier.cuts[-1]] == earlier.tokens[: earlier.cuts[-1]]
        assert all(any(0 <= mark - cut <= 1 for cut in prompt.cuts) for mark in prompt.marks)
        chat, earlier = [*chat, user(question), {"role": "assistant", "content": "Long. " * 200 + "\n\nEnd."}], prompt
    assert len(prompt.cuts) == 6  # the system prompt, four answers and the question after the document


def test_our_own_template():
    check(TEMPLATE)


def test_the_published_templates(data):
    files = [*data.glob("templates/*.jinja"), *data.glob("published/**/*.jinja")]
    assert len(files) > 5
    for file in files:
        check(file.read_text("utf-8"))
