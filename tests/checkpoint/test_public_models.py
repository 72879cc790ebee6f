"""Google's checkpoints, on real text."""

import json
import math

import pytest
import torch
import transformers

import bertsmith
from support.outside import hub, shared

ENGLISH, CHINESE, TINY = (
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-chinese",
    "google/bert_uncased_L-2_H-128_A-2",
)


def lines_of(corpus):
    files = sorted(path for path in shared(corpus).rglob("*") if path.is_file())
    lines = [line for path in files for line in path.read_text(encoding="utf-8").split("\n") if line]
    return (
        [part for line in lines for part in json.loads(line)["text"].split("\n")] if corpus == "zhwiki" else lines
    )


@pytest.mark.parametrize(("name", "corpus"), [(ENGLISH, "enwiki/valid"), (CHINESE, "zhwiki")])
def test_ids_and_predictions_equal_those_of_transformers(name, corpus):
    lines, tokenizer = lines_of(corpus), transformers.AutoTokenizer.from_pretrained(hub(name))
    assert len(lines) > 2000
    assert list(map(bertsmith.Tokenizer.load(name).encode, lines)) == tokenizer(lines).input_ids

    by_length = sorted(filter(None, lines), key=len)
    texts = [f"{text[:300]} [MASK] {text[:9]}" for text in by_length[:: len(by_length) // 5]]
    answers = bertsmith.load(name, precision="fp32").predict([{"text": text, "pair": "a"} for text in texts])
    reference = transformers.BertForMaskedLM.from_pretrained(name)
    inputs = tokenizer(texts, ["a"] * len(texts), padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = reference(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].log_softmax(-1)
    for answer, scores in zip(answers, expected, strict=True):
        for guess in answer["masks"][0]:
            assert math.log(guess["score"]) == pytest.approx(
                scores[tokenizer.vocab[guess["token"]]].item(), abs=1e-3
            )


def test_googles_heads_predict_sensibly():
    model = bertsmith.load(hub(ENGLISH))
    assert model.info()["parameters"] == 109_482_240
    assert model.predict("He was born in new [MASK].")["masks"][0][0]["token"] == "york"
    first = "She went to the bakery early in the morning."
    seconds = ["She bought a loaf of bread there.", "Jupiter has dozens of moons."]
    assert [model.predict({"text": first, "pair": pair})["label"] for pair in seconds] == ["next", "random"]


def test_chinese_masks_need_no_spaces():
    (guesses,) = bertsmith.load(hub(CHINESE)).predict("今天[MASK]气很好。")["masks"]
    assert guesses[0]["token"] == "天"


def test_continuing_from_a_checkpoint_lowers_its_loss_on_a_new_domain(tmp_path):
    abstracts = shared("biomed_unlabelled/chemprot_training_abstracts.tsv").read_text(encoding="utf-8")
    valid = tmp_path / "valid.txt"
    texts = [line.split("\t")[-1] for line in abstracts.split("\n") if line]
    valid.write_text("\n\n".join(texts[:40]), encoding="utf-8")
    before = bertsmith.load(hub(TINY)).evaluate(valid)["metrics"]["mlm_loss"]
    after = bertsmith.pretrain(texts=texts[40:], output=tmp_path / "out", model=TINY, valid=valid, steps=60)
    assert after.run["metrics"]["mlm_loss"] < before - 0.2
