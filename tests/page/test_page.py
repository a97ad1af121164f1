"""The chat page, in a real browser. PAGE_SCREENSHOTS names a folder for pictures of it."""

import base64
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from threading import Event

import pytest
from playwright.sync_api import expect, sync_playwright

from runtime import Model
from runtime.server.access import Access
from runtime.server.models import Shelf
from tests.gpus import DATA
from tests.runtime.scripted import PATIENCE, scripted_model, serving
from tests.sights import noise, saved

REPLY = """A **delta rule** corrects what its memory predicts:

1. Decay the state.
2. Write only the *error*.

```python
state = state * decay + outer(key, beta * (value - key @ state))
```

| layer | memory |
|---|--:|
| Attention | grows |
| DeltaNet | constant |"""
HOSTILE = (
    "<script>window.owned=1</script><img src=/leak onerror='window.owned=1'> ![a](/leak) [b](javascript:owned=1) "
    '<style>*{background:url(/leak)}</style><iframe src=/leak></iframe> [c](/x "\\" onmouseover=\\"window.owned=1")\n'
    '```"><img src=/leak>\n</code><img src=/leak>\n```'
)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=1000 * PATIENCE / 4)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the path")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens the page of a new server. Afterwards, it has asked for nothing else, and no script has failed."""
    asked, errors = [], []

    def visit(served, access=None, **options):
        root = stack.enter_context(serving(served, access)).removesuffix("v1")
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        page = stack.enter_context(context).new_page()
        page.on("request", lambda request: asked.append(request.url.removeprefix(root)))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(root)
        return page

    with ExitStack() as stack:
        yield visit
    assert ([url for url in asked if url and not url.startswith(("page/", "v1/", "#"))], errors) == ([], [])


def say(page, text, replies=1):
    expect(page.locator("#place")).not_to_be_empty()
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")
    expect(page.locator("article.assistant")).to_have_count(replies)
    expect(page.get_by_role("button", name="Retry")).to_be_visible()


def test_markdown_streams_and_escape_stops_it(visit):
    released = Event()

    def script(prompt):
        yield "Done.\n\nA **bold** start\n\nand "
        released.wait(PATIENCE)
        yield "an end"

    model = scripted_model(script)
    page = visit(model)
    expect(page.locator("#place")).to_have_text("on the CPU")
    page.keyboard.type("Hi")
    page.keyboard.press("Enter")
    expect(page.locator("article strong")).to_have_text("bold")
    page.keyboard.press("Escape")
    expect(page.locator("article.assistant")).to_contain_text("stopped")
    assert model.decoder.generations[0].cancel.wait(PATIENCE)
    released.set()
    expect(page.locator("article.assistant p")).to_have_text(["Done.", "A bold start", "and"])


def test_retry_edit_and_a_reload_keep_the_chat(visit):
    model = scripted_model(lambda prompt: [f"Answer {len(model.decoder.prompts)}"])
    page = visit(model)
    say(page, "One")
    say(page, "Two", replies=2)
    page.get_by_role("button", name="Retry").press("Enter")
    expect(page.locator("article.assistant p")).to_have_text(["Answer 1", "Answer 3"])
    page.get_by_role("button", name="Edit").last.press("Enter")
    page.keyboard.type(" more")
    page.keyboard.press("Enter")
    expect(page.locator("article.assistant p")).to_have_text(["Answer 1", "Answer 4"])
    assert ("Two more" in model.decoder.prompts[-1], "Answer 3" in model.decoder.prompts[-1]) == (True, False)

    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    page.get_by_role("button", name="One", exact=True).click()
    expect(page.locator("article.user .plain")).to_have_text(["One", "Two more"])
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete One").click()
    expect(page.locator("#chats li, article")).to_have_count(0)


def test_markup_in_replies_questions_and_names_stays_text(visit):
    model = scripted_model(f"{HOSTILE}\n</think>\n\n{HOSTILE}")
    model.name = "<img src=/leak onerror='window.owned=1'>"
    page = visit(model)
    page.get_by_label("Think").check()
    page.get_by_label("Message", exact=True).focus()
    say(page, HOSTILE)
    for _ in range(2):
        expect(page.locator("article.assistant .markdown")).to_contain_text("<script>window.owned=1</script>")
        expect(page.locator("option")).to_have_text(model.name)
        expect(page.locator("details .plain")).to_have_text(HOSTILE)
        assert page.locator("body :is(script, img, style, iframe, [onmouseover], [href^=javascript])").count() == 0
        assert page.evaluate("window.owned") is None
        page.reload()


def test_it_asks_for_the_key_until_it_is_right(visit):
    page = visit(scripted_model("Hello."), Access(api_key="sécret"))
    for key in ("wrong", "sécret"):
        with page.expect_response("**/v1/models"):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
    say(page, "Hi")
    expect(page.locator("article.assistant p")).to_have_text("Hello.")


def test_a_pasted_picture_reaches_the_model_that_was_picked_and_a_refusal_loses_nothing(visit):
    folders = {"blind": DATA / "bundle-v2-resize", "seeing": DATA / "bundle-v2-vision"}
    page = visit(Shelf(lambda: folders, lambda folder: Model.load(folder, "cpu", 64), PATIENCE, None, 1024))
    expect(page.locator("#place")).to_have_text("not loaded yet")
    copy = "data => navigator.clipboard.write([new ClipboardItem({'image/png': new Blob([Uint8Array.fromBase64(data)], {type: 'image/png'})})])"  # noqa: E501
    page.evaluate(copy, base64.b64encode(saved(noise(24, 16))).decode())
    page.keyboard.press("ControlOrMeta+V")
    expect(page.locator("#attached img")).to_be_visible()
    page.keyboard.type("What?")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("no vision tower")
    expect(page.locator("#text")).to_have_value("What?")
    page.get_by_label("Model", exact=True).select_option("seeing")
    say(page, "")
    expect(page.locator("article.user img")).to_be_visible()
    expect(page.locator("#place")).to_have_text("on the CPU")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1000), ("dark", 1000), ("light", 360), ("dark", 360)])
def test_it_fits_the_screen_with_folded_reasoning_and_code_that_can_be_copied(visit, scheme, width):
    model = scripted_model(f"The user wants it short.\n</think>\n\n{REPLY}")
    page = visit(model, color_scheme=scheme, viewport={"width": width, "height": 680})
    page.get_by_label("Think").check()
    page.get_by_label("Message", exact=True).focus()
    say(page, "What is the delta rule?")
    expect(page.get_by_text("wants it short")).to_be_hidden()
    expect(page.locator("article.assistant footer")).to_contain_text("tok/s")
    page.locator("pre").get_by_role("button").press("Enter")
    expect(page.locator("pre button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").startswith("state = state * decay")
    assert page.evaluate("[document.documentElement, messages].every((each) => each.scrollWidth <= each.clientWidth)")
    assert (page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)") == (
        scheme == "light"
    )
    if folder := os.environ.get("PAGE_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{scheme}-{width}.png")
    if width < 800:
        page.get_by_role("button", name="Chats").click()
    expect(page.get_by_role("button", name="New chat")).to_be_visible()
