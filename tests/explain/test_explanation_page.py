import numpy as np
import pytest
import torch
import transformers

import bertsmith
from bertsmith.explain import Fragment, Influence
from support.commands import call
from support.oracle import random_reference, save_reference
from support.samples import MARKUP
from support.tasks import TASKS, as_input, rows_for, sentence

TEXT, PAIR = sentence("owl", "barn"), sentence("cat", "field")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    network = random_reference()
    folder = save_reference(network, tmp_path_factory.mktemp("reference"))
    return network, transformers.BertTokenizer.from_pretrained(folder), folder


@pytest.fixture
def explained(view, tmp_path):
    def open_page(folder, *inputs, **options):
        path = tmp_path / "page.html"
        bertsmith.load(folder, precision="fp32").explain(*inputs, output=path)
        return view(path, **options)

    return open_page


def cards(page, where):
    return [text.split("\n") for text in page.locator(f"#{where} .card:not(.names)").all_inner_texts()]


@torch.no_grad()
def test_pieces_attention_and_guesses_are_those_of_transformers(explained, reference):
    network, tokenizer, folder = reference
    page, inputs = explained(folder, TEXT, PAIR), tokenizer(TEXT, PAIR, return_tensors="pt")
    ids, segments = inputs["input_ids"][0].tolist(), inputs["token_type_ids"][0].tolist()
    rows = zip(tokenizer.convert_ids_to_tokens(ids), ids, segments, range(len(ids)), strict=True)
    assert cards(page, "pieces") == [list(map(str, row)) for row in rows]

    attention = network(**inputs, output_attentions=True).attentions
    page.get_by_title("Layer 2, head 3").click()
    page.locator("#from button").nth(4).click()
    page.mouse.move(0, 0)

    def shown():
        return np.array([int(text[:-1] or 0) for text in page.locator("#to small").all_inner_texts()]) / 100

    assert shown() == pytest.approx(attention[1][0, 2, 4].numpy(), abs=0.008)
    page.select_option("#layer", "1")
    page.select_option("#head", "mean of all")
    assert shown() == pytest.approx(attention[0][0, :, 4].mean(0).numpy(), abs=0.008)

    inputs["input_ids"][0, 2] = tokenizer.mask_token_id
    chances = network(**inputs).prediction_logits[0, 2].softmax(-1)
    best = 5 + int(chances[5:].argmax())
    token, own, guesses = page.locator("#guesses tr").nth(2).locator("td").all_inner_texts()
    assert (token, own) == ("owl", f"{chances[ids[2]]:.1%}")
    assert guesses.startswith(f"{tokenizer.convert_ids_to_tokens(best)} {chances[best]:.1%}")


def test_a_training_example_marks_each_masked_token_and_can_be_drawn_again(explained, trained):
    page = explained(trained, f"{TEXT} {PAIR}", TEXT)
    tokens, first = [card[0] for card in cards(page, "pieces")], cards(page, "example")
    fates = set()
    for token, (seen, fate, target) in zip(tokens, first, strict=True):
        fates.add(fate := fate.strip())
        assert target.strip() == (f"→ {token}" if fate else "")
        assert (seen == "[MASK]", seen == token) == (fate == "masked", fate in ("kept", ""))
    assert fates == {"", "masked", "replaced", "kept"}
    page.click("#draw")
    assert cards(page, "example") != first


@torch.no_grad()
def test_a_word_counts_for_what_the_answer_loses_without_it(explained, tuned):
    network = transformers.AutoModelForSequenceClassification.from_pretrained(tuned("classify"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned("classify"))

    def lead(text):
        logits = network(**tokenizer(text, return_tensors="pt")).logits[0]
        return float(2 * logits[network.config.label2id["鸟"]] - logits.sum())

    page = explained(tuned("classify"), TEXT)
    effect = float(page.locator(".words span", has_text="owl").get_attribute("title"))
    assert page.inner_text("#answer") == "鸟"
    assert effect == pytest.approx(lead(TEXT) - lead(TEXT.replace("owl", "")), rel=0.01, abs=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_every_task_shows_its_words_whole_and_markup_stays_text(explained, tuned, task):
    given = as_input(rows_for(task, 1)[0])
    given["text"] += f"  图书馆 {MARKUP}"
    page = explained(tuned(task), given)
    sides = [given["text"], *given.get("choices", []), *([given["pair"]] if "pair" in given else [])]
    assert page.locator(".influence").first.locator(".words").all_text_contents() == sides
    assert page.locator(".words span").count() and "no trained masked-word head" in page.inner_text("body")


def test_a_long_text_is_cut_for_attention_and_whole_for_the_answer(explained, tuned, trained, caplog):
    text, length = " ".join([TEXT] * 40), bertsmith.load(trained).info()["max_length"]  # 320 tokens
    page = explained(tuned("classify"), text)
    assert page.text_content(".words") == text and "Each run of up to 3 words" in page.inner_text(".key")
    assert f"{-(-320 // (length - 2))} passes" in caplog.text
    page = explained(trained, text)
    assert len(cards(page, "pieces")) == length and f"{length - 2} of the input's 320 tokens" in page.inner_text(
        ".warning"
    )


def test_the_page_has_a_dark_mode(explained, trained):
    def brightness(scheme):
        page = explained(trained, MARKUP, color_scheme=scheme)
        assert page.text_content(".input") == MARKUP
        colours = page.evaluate("(s => [s.color, s.backgroundColor])(getComputedStyle(document.body))")
        return [np.mean(list(map(int, colour[4:-1].split(",")))) for colour in colours]

    (light_ink, light_page), (dark_ink, dark_page) = brightness("light"), brightness("dark")
    assert max(light_ink, dark_page) < 50 and min(light_page, dark_ink) > 200


def test_a_notebook_shows_the_same_page_in_a_frame(view, trained, tmp_path):
    page = bertsmith.load(trained).explain(f"The [MASK] {MARKUP}")
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{page._repr_html_()}', encoding="utf-8")
    frame = view(tmp_path / "notebook.html").frame_locator("iframe")
    assert frame.locator("#from button").nth(2).inner_text() == "[MASK]"
    assert frame.locator(".input").text_content() == f"The [MASK] {MARKUP}" and len(repr(page)) < 80


@pytest.mark.parametrize(
    ("text", "output", "message"),
    [
        (" ", "page.html", "has 0"),
        ("the " * 5001, "page.html", "5,000 tokens"),
        ("the", "data.csv", ".html"),
        ("the", "nowhere/page.html", "folder"),
    ],
    ids=["empty", "long", "suffix", "folder"],
)
def test_mistakes_are_named(trained, tmp_path, text, output, message):
    outcome = call("explain", trained, text, "-o", tmp_path / output)
    assert outcome.code == 2 and message in outcome.err and not list(tmp_path.iterdir())


def effects(page, claim=0):
    spans = page.locator(".influence").nth(claim).locator(".words span").all()
    return {span.text_content(): float(span.get_attribute("title") or "nan") for span in spans}


@torch.no_grad()
def test_an_entity_is_weighed_by_its_label_and_not_by_its_bounds(explained, tuned):
    network = transformers.AutoModelForTokenClassification.from_pretrained(tuned("tag"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned("tag"))
    tags = [number for tag, number in network.config.label2id.items() if tag.endswith("WHERE")]

    def log_odds(text):
        chances = network(**tokenizer(text, return_tensors="pt")).logits[0].double().softmax(-1)
        return chances[:, tags].sum(-1).logit()

    page = explained(tuned("tag"), TEXT)
    assert page.locator(".influence").nth(1).locator(".named").all_text_contents() == ["in", "the", "barn"]
    expected = (log_odds(TEXT)[[5, 7]] - log_odds(TEXT.replace("in the", "in"))[[5, 6]]).mean()
    assert effects(page, 1)["the"] == pytest.approx(float(expected), rel=0.01, abs=1e-3)
    assert np.isnan(effects(page)["owl"])


@torch.no_grad()
def test_an_answer_is_weighed_by_its_start_and_its_end(explained, tuned):
    network = transformers.AutoModelForQuestionAnswering.from_pretrained(tuned("qa"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned("qa"))

    def log_odds(context):
        inputs = tokenizer("The beast is in?", context, return_tensors="pt")
        outputs, rows = network(**inputs), [0, *inputs["token_type_ids"][0].nonzero()[:-1, 0]]
        start, end = (logits[0, rows].double().softmax(0).logit() for logits in outputs[:2])
        return float(start[-3] + end[-2]) / 2

    page = explained(tuned("qa"), "The beast is in?", PAIR)
    assert page.inner_text("#answer") == "the field"
    assert effects(page)["milk"] == pytest.approx(log_odds(PAIR) - log_odds(PAIR.replace("milk", "")), 0.01, 1e-3)


def test_a_sentence_encoder_shows_one_text_without_an_answer(explained, tuned):
    page = explained(tuned("similarity"), TEXT)
    assert len(cards(page, "pieces")) == 10 and not page.locator("#answer").count()


def test_a_typed_mask_is_answered_first_and_special_tokens_are_explained(explained, trained):
    page = explained(trained, text := "The owl [MASK] mice 鸮", viewport={"width": 390, "height": 800})
    best = bertsmith.load(trained, precision="fp32").predict(text)["masks"][0][0]["token"]
    assert page.inner_text("#masks").startswith(best) and page.locator("#masks").bounding_box()["y"] < 400
    assert page.locator("#specials b").all_inner_texts() == ["[CLS]", "[MASK]", "[UNK]", "[SEP]"]
    guesses = page.locator("#guesses td").last.bounding_box()
    assert guesses["x"] + guesses["width"] <= 390


def test_a_tokens_strongest_targets_stay_on_the_screen(explained, trained):
    page = explained(trained, " ".join([TEXT] * 3), viewport={"width": 390, "height": 300})
    page.locator("#from button").nth(22).click()
    shares = [int(text[:-1] or 0) for text in page.locator("#to small").all_inner_texts()]
    line = page.locator("#strongest-targets")
    assert f") {max(shares)}%" in line.inner_text().partition(", ")[0] and 0 <= line.bounding_box()["y"] < 300


def test_small_effects_do_not_get_the_full_colour():
    for effects, full_colour in (([0.01, -0.02], 1), ([-3.0], 3)):
        words = [Fragment("a", effect) for effect in effects]
        assert Influence("label", "log-odds", [words], words, strong_effect=1).full_colour == full_colour


def test_a_sentence_encoder_explains_its_choice(view, tuned, tmp_path):
    choices, path = ["cat milk", "owl mice"], tmp_path / "page.html"
    outcome = call("explain", tuned("similarity"), TEXT, "-o", path, *(f"--choice={name}" for name in choices))
    assert outcome.code == 0
    model = bertsmith.load(tuned("similarity"), precision="fp32")

    def lead(text):
        source, *names = model.embed([text, *choices])
        return float(source @ (names[1] - names[0]))

    model.explain(TEXT, choices=choices, output=path)
    page = view(path)
    assert (page.inner_text("#answer"), page.text_content(".words")) == ("owl mice", TEXT)
    assert effects(page)["owl"] == pytest.approx(20 * (lead(TEXT) - lead(TEXT.replace("owl", ""))), 0.01, 0.01)


def test_a_mask_is_answered_and_shown_wherever_it_stands(explained, reference):
    _, _, folder = reference
    text = f"[MASK] {TEXT * 25} The [MASK] hunts"
    expected = [guesses[0]["token"] for guesses in bertsmith.load(folder, precision="fp32").predict(text)["masks"]]
    page = explained(folder, text)
    assert page.locator("#masks p").count() == 2
    assert [line.locator("bdi").first.inner_text() for line in page.locator("#masks p").all()] == expected
    page = explained(folder, text.removeprefix("[MASK]"))
    assert [card[0] for card in cards(page, "pieces")[-4:]] == ["the", "[MASK]", "hunts", "[SEP]"]


@pytest.mark.parametrize("task", [None, *TASKS])
def test_an_unreadable_text_has_no_prediction_to_explain(trained, tuned, task):
    given = as_input(rows_for(task, 1)[0]) if task else {}
    with pytest.raises(bertsmith.InputError, match="unreadable"):
        bertsmith.load(tuned(task) if task else trained).explain(
            given | {"text": "这家店太差了[MASK]再也不会来买东西了" * 2}
        )


def test_a_blank_context_has_no_prediction_to_explain(tuned):
    with pytest.raises(bertsmith.InputError, match="blank"):
        bertsmith.load(tuned("qa")).explain("The beast is in?", " ")


def test_an_unreadable_text_with_no_question_shows_its_pieces_and_no_guess(explained, trained):
    page = explained(trained, "太差了")
    assert [card[0] for card in cards(page, "pieces")] == ["[CLS]", *["[UNK]"] * 3, "[SEP]"]
    assert "unreadable" in page.inner_text(".warning") and not page.locator("#guesses").count()
