import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

import bertsmith
from support.families import random_model
from support.samples import MARKUP
from support.sbert import save_cross_encoder
from support.server import serving
from support.tasks import as_input, rows_for, sentence
from support.tokenizer_kinds import backend_of, save_tokenizer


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


def test_a_prediction_with_unknown_keys_is_listed(opened, tuned, monkeypatch):
    with opened(tuned("classify")) as (page, _):
        monkeypatch.setattr("bertsmith.tasks.classify.Classify.decode", lambda *_: {"grade": 3, "range": [2, 4]})
        ask(page, "the owl")
        assert page.locator("#result > *").all_inner_texts() == ["grade: 3", "range: [2,4]"]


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


def test_what_is_left_out_is_reported(opened, tuned):
    with opened(tuned("classify")) as (page, _):
        page.click("#run")
        expect(page.locator("#error")).to_have_text('Fill in the box "Text" first.')
        ask(page, "The owl 鸮")
        assert re.search("1 input.*vocabulary", page.inner_text("#notes"))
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


def test_a_models_own_mask_is_filled_in_its_place(opened, tmp_path):
    backend = backend_of("bytes")
    random_model("roberta", "ForMaskedLM", vocab_size=backend.get_vocab_size()).save_pretrained(tmp_path)
    with opened(save_tokenizer(tmp_path, backend)) as (page, model):
        ask(page, text := "The <mask> hunts [MASK] in the barn.")
        first, second = (guesses[0]["token"] for guesses in model.predict(text)["masks"])
        assert page.inner_text(".text") == f"The {first} hunts {second} in the barn."


def test_a_reranker_asks_for_documents_and_ranks_them(opened, tmp_path):
    documents = [sentence("owl", "barn"), "这家店太差了", sentence("cat", "field")]
    with opened(save_cross_encoder(tmp_path / "model")) as (page, model):
        expect(page.locator("#about")).to_contain_text("Task: rerank.")
        page.fill("#text", "the owl")
        page.click("#run")
        expect(page.locator("#error")).to_contain_text('Fill in the box "Documents')
        ask(page, "the owl", "\n".join(documents))
        expected = [documents[rank["index"]] for rank in model.rerank("the owl", documents)[:2]]
        assert page.locator(".score span:first-child").all_inner_texts() == expected
        assert 'No score for "这家店太差了". The text is unreadable' in page.inner_text("#result")


@pytest.mark.parametrize("task", ["classify", "regress", "tag"])
def test_an_unreadable_text_gets_no_prediction(opened, tuned, task):
    with opened(tuned(task)) as (page, _):
        ask(page, "这家店太差了")
        assert page.inner_text("#result").startswith("No answer. The text is unreadable")


def test_on_a_phone_a_long_label_has_the_whole_width_and_run_keeps_the_focus(opened, tuned):
    label = "balance_not_updated_after_transfer"
    with opened(tuned("classify")) as (page, _):
        page.set_viewport_size({"width": 390, "height": 800})
        answer_with(page, {"label": "7", "scores": {label: 0.4, "7": 0.6}})
        page.fill("#text", "owl")
        page.press("#run", "Enter")
        assert page.inner_text(".chosen span") == "7"
        assert page.get_by_text(label).bounding_box()["height"] == 24  # one line
        expect(page.locator("#run")).to_be_focused()


def test_an_entity_has_its_colour_whatever_else_is_found(opened, tuned):
    def hues(*labels):
        entities = [{"start": n, "end": n + 1, "text": "o", "label": x, "score": 1} for n, x in enumerate(labels)]
        answer_with(page, {"entities": entities})
        ask(page, "owl")
        return page.locator("mark").evaluate_all("marks => marks.map(m => getComputedStyle(m).backgroundColor)")

    with opened(tuned("tag")) as (page, _):
        where, who = hues("WHERE", "WHO")
        assert [who] == hues("WHO") != hues("WHERE") == [where]
