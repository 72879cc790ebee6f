from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

import bertsmith
from support.samples import MARKUP
from support.server import serving
from support.tasks import as_input, rows_for, sentence


@pytest.fixture
def opened(browser):
    @contextmanager
    def open_page(folder, api_key=None):
        model, requests, errors = bertsmith.load(folder, precision="fp32"), [], []
        with serving(model, api_key) as client, browser.new_page() as page:
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(str(client.base_url))
            yield page, model
        assert not errors and all(url.startswith(str(client.base_url)) for url in requests)

    return open_page


def ask(page, text, second=None):
    page.fill("#text", text)
    if second is not None:
        page.fill("#second", second)
    page.click("#run")
    page.wait_for_selector("#result > *")
    assert page.locator("img, u").count() == 0


def test_masks_are_filled_and_markup_stays_text(opened, trained):
    with opened(trained) as (page, model):
        ask(page, text := f"{MARKUP} The [MASK] sleeps.")
        (guesses,) = model.predict(text)["masks"]
        assert page.inner_text(".text") == text.replace("[MASK]", guesses[0]["token"])
        assert page.locator(".score span:first-child").all_inner_texts() == [guess["token"] for guess in guesses]


def test_entities_are_highlighted_in_place_after_an_emoji(opened, tuned):
    with opened(tuned("tag")) as (page, model):
        ask(page, text := f"\ufe0f\U000e0001{sentence('owl', 'barn')} {MARKUP}")
        entities = model.predict(text)["entities"]
        assert entities and page.locator("mark").all_text_contents() == [e["text"] + e["label"] for e in entities]


def test_scores_are_bars_behind_the_key(opened, tuned):
    with opened(tuned("classify"), "sesame") as (page, model):
        expect(page.locator("#error")).to_have_text("Enter the API key.")
        page.fill("#key", "sesame")
        ask(page, text := sentence("owl", "barn"))
        assert page.inner_text(".chosen span") == "鸟"
        bar, track = (page.locator(name).first.bounding_box()["width"] for name in (".bar", ".track"))
        assert bar / track == pytest.approx(model.predict(text)["score"], abs=0.01)


@pytest.mark.parametrize("task", ["qa", "choice", "similarity"])
def test_tasks_with_a_second_text(opened, tuned, task):
    given = as_input(rows_for(task, 1)[0])
    with opened(tuned(task)) as (page, model):
        ask(page, given["text"], given.get("pair") or "\n".join([*given["choices"], ""]))
        result = model.predict(given)
        if task == "similarity":
            assert float(page.inner_text(".number")) == pytest.approx(result["similarity"], abs=1e-4)
        else:
            best = given["choices"][result["choice"]] if task == "choice" else result["answer"] or "No answer"
            assert page.inner_text(".score span") == best


def answer_with(page, result):
    page.route("**/predict", lambda route: route.fulfill(json=[result]))


def test_adjacent_masks_show_their_best_phrase_and_no_piece_marks(opened, trained):
    masks = [[{"token": token, "score": 0.5}] for token in ("书", "书", "##e")]
    with opened(trained) as (page, _):
        answer_with(
            page, {"masks": masks, "phrases": [{"masks": [0, 1], "guesses": [{"text": "图书", "score": 0.4}]}]}
        )
        ask(page, "去[MASK][MASK]馆 lik[MASK]")
        assert page.inner_text(".text") == "去图书馆 like"


def test_what_is_left_out_is_said(opened, tuned):
    with opened(tuned("classify")) as (page, _):
        page.click("#run")
        expect(page.locator("#error")).to_have_text('Fill in the box "Text" first.')
        ask(page, "The owl 鸮")
        assert "1 with words or characters that the vocabulary lacks" in page.inner_text("#notes")
        answer_with(page, {"label": "n0", "scores": {f"n{n}": 0.01 for n in range(77)}})
        ask(page, "owl")
        assert page.locator(".score").count() == 20 and "the best 20 of 77" in page.inner_text("#result")


def test_behind_a_key_the_second_box_appears_before_the_first_run(opened, tuned):
    with opened(tuned("similarity"), "sesame") as (page, _):
        expect(page.locator("#error")).to_have_text("Enter the API key.")
        page.fill("#text", "owl")
        page.fill("#key", "ｓｅｓａｍｅ")
        page.click("#run")
        expect(page.locator("#error")).to_contain_text("full-width")
        page.fill("#key", "sesame")
        page.click("#run")
        expect(page.locator("#second")).to_be_focused()
        assert page.inner_text("#error") == page.inner_text("#result") == ""
        ask(page, "owl", "hen")
        assert "from -1 to 1" in page.inner_text("#result")


def test_a_changed_a_slow_and_a_broken_server_are_explained(opened, tuned):
    with opened(tuned("classify")) as (page, model):
        page.route("**/info", lambda route: route.fulfill(json=model.info() | {"model": "another", "texts": 1}))
        ask(page, "owl")
        assert page.inner_text("#name") == "another"
        waiting = []
        page.route("**/predict", lambda route: waiting.append(route))
        page.click("#run")
        expect(page.locator("#status")).to_contain_text("Working")
        waiting[0].fulfill(status=502, body="<html>Bad Gateway</html>")
        expect(page.locator("#error")).to_contain_text("HTTP status 502, is not from bertsmith")
        page.route("**/info", lambda route: route.abort())
        page.click("#run")
        expect(page.locator("#error")).to_contain_text("The server does not answer")
