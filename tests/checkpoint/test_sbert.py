"""Folders that sentence-transformers saved give its outputs here, and ours give our outputs there."""

import json
import pickle
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from fastapi.testclient import TestClient
from sentence_transformers import CrossEncoder, SentenceTransformer

import bertsmith
from bertsmith import InputError
from bertsmith.options import PromptOptions
from bertsmith.serve.app import create_app
from support.commands import call
from support.folders import edit_json
from support.oracle import random_reference, save_reference
from support.samples import PLACES, write
from support.sbert import LENGTH, save_cross_encoder, save_encoder
from support.tasks import QUICK, rows_for
from support.tokenizer_kinds import save_model

LONG = "the cat drinks milk . " * 6 + "the dog sleeps . " * 6
TEXTS = ["The cat drinks milk.", "", "the dog", LONG]
PAIRS = [("the cat", "The dog sleeps."), ("the dog", LONG), (LONG, "milk " + LONG)]
PROMPTS = {"query": "the cat . ", "document": "dog "}
AS_ENCODER = QUICK | {"task": "similarity"}
ENCODERS = {
    "plain": {},
    "default prompt": {"prompts": PROMPTS, "default_prompt_name": "query"},
    "mean without prompt": {"prompts": PROMPTS, "default_prompt_name": "query", "include_prompt": False},
    "cls without prompt": {"prompts": PROMPTS, "mode": "cls", "include_prompt": False},
    "max without prompt": {"prompts": PROMPTS, "mode": "max", "include_prompt": False},
    "everything": {
        "prompts": PROMPTS,
        "default_prompt_name": "document",
        "include_prompt": False,
        "dense": True,
        "truncate_dim": 6,
        "similarity_fn_name": "euclidean",
    },
}


def ours(folder):
    return bertsmith.load(folder, precision="fp32")


def theirs(folder):
    return SentenceTransformer(str(folder), device="cpu")


def as_inputs(pairs):
    return [{"text": text, "pair": pair} for text, pair in pairs]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("everything") / "model", **ENCODERS["everything"])


@pytest.mark.parametrize("settings", ENCODERS.values(), ids=ENCODERS)
def test_vectors_equal_those_of_sentence_transformers(tmp_path, settings):
    folder = save_encoder(tmp_path / "model", **settings)
    model, oracle = ours(folder), theirs(folder)
    for options in ({}, {"prompt": ""}, {"prompt": "milk "}, {"prompt_name": "query"}):
        expected = oracle.encode(TEXTS, **options)
        assert_close(model.embed(TEXTS, truncate=True, **options), expected)
        assert_close(model.embed(TEXTS[:-1], **options), expected[:-1])
    assert_close(model.embed(as_inputs(PAIRS), truncate=True), oracle.encode(PAIRS))


@pytest.mark.parametrize("kind", ["bytes", "unigram"])
def test_a_prompt_and_lower_case_with_other_tokenizers(tmp_path, kind):
    base = save_model(tmp_path / "base", kind)
    folder = save_encoder(tmp_path / "model", base, include_prompt=False)
    cased = ours(folder).embed("The Cat")
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    assert not np.allclose(ours(folder).embed("The Cat"), cased)
    assert_close(
        ours(folder).embed(TEXTS, prompt="The ", truncate=True), theirs(folder).encode(TEXTS, prompt="The ")
    )


def test_do_lower_case_keeps_accents_and_survives_fine_tuning(tmp_path):
    base = save_reference(random_reference(transformers.BertModel), tmp_path / "base")
    edit_json(base / "tokenizer_config.json", do_lower_case=False)
    folder, texts = save_encoder(tmp_path / "model", base), ["The CAT", "the cát"]
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    assert_close(ours(folder).embed(texts), theirs(folder).encode(texts))
    tuned = bertsmith.finetune(
        rows=rows_for("similarity", 30), output=tmp_path / "t", model=folder, steps=1, **AS_ENCODER
    )
    assert_close(tuned.embed(texts), theirs(tmp_path / "t").encode(["the cat", "the cát"]))


@pytest.mark.parametrize("function", ["cosine", "dot", "euclidean", "manhattan"])
def test_the_declared_similarity_holds(tmp_path, function):
    folder = save_encoder(tmp_path / "model", similarity_fn_name=function, **ENCODERS["default prompt"])
    oracle = theirs(folder)
    expected = oracle.similarity_pairwise(*(oracle.encode(list(texts)) for texts in zip(*PAIRS, strict=True)))
    found = [result["similarity"] for result in ours(folder).predict(as_inputs(PAIRS), truncate=True)]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_each_window_of_a_long_text_gets_the_prompt(tmp_path):
    model = ours(save_encoder(tmp_path / "model", **ENCODERS["mean without prompt"]))
    halves = ["cat " * 15, "dog " * 15]
    assert_close(model.embed("".join(halves)), model.embed(halves).mean(0))


def test_the_command_line_truncates_warns_and_saves(everything, tmp_path, caplog):
    options = ["--truncate", "--prompt-name", "query", "--precision", "fp32"]
    assert call("embed", everything, *TEXTS, "-o", tmp_path / "v.npy", *options).code == 0
    assert_close(np.load(tmp_path / "v.npy"), theirs(everything).encode(TEXTS, prompt_name="query"))
    assert re.search(rf"\b1 .*\b{LENGTH} tokens", caplog.text)
    found = call("predict", everything, LONG, "--pair", "cat", "--json", *options).json
    assert found == ours(everything).predict({"text": LONG, "pair": "cat"}, truncate=True, prompt_name="query")


def test_a_tokenizer_that_cuts_on_the_left_and_a_longer_declared_length(tmp_path):
    folder = save_encoder(tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", truncation_side="left")
    edit_json(folder / "sentence_bert_config.json", max_seq_length=LENGTH + 9)
    assert_close(ours(folder).embed(TEXTS, truncate=True), theirs(folder).encode(TEXTS))


def test_an_encoder_in_a_subfolder_opens_and_pickles(everything, tmp_path):
    folder = shutil.copytree(everything, tmp_path / "old")
    (folder / "0_Transformer").mkdir()
    for path in [*folder.glob("*.*")]:
        if path.name not in ("modules.json", "config_sentence_transformers.json"):
            path.rename(folder / "0_Transformer" / path.name)
    modules = (folder / "modules.json").read_text(encoding="utf-8")
    write(folder / "modules.json", modules.replace('"path": ""', '"path": "0_Transformer"'))
    write(folder / "config.json", '{"__version__": "0.2.0"}')
    expected = theirs(folder).encode(TEXTS)
    assert bertsmith.Tokenizer.load(folder).encode("cat") == ours(everything).tokenizer.encode("cat")
    pickled = pickle.dumps(ours(folder))
    shutil.rmtree(folder)
    assert_close(pickle.loads(pickled).embed(TEXTS, truncate=True), expected)


def test_every_setting_survives_finetune_and_distill(everything, tmp_path, caplog):
    rows = rows_for("similarity", 40)
    tuned = bertsmith.finetune(rows=rows, output=tmp_path / "tuned", model=everything, steps=4, **AS_ENCODER)
    student = bertsmith.distill(tuned, rows=rows, output=tmp_path / "student", steps=2, precision="fp32")
    assert not np.allclose(tuned.embed(TEXTS), ours(everything).embed(TEXTS), atol=1e-4)
    for model, name in ((tuned, "tuned"), (student, "student")):
        oracle = theirs(tmp_path / name)
        assert (oracle.prompts, oracle.default_prompt_name) == (PROMPTS, "document")
        assert (oracle.similarity_fn_name, oracle.truncate_dim, oracle[1].include_prompt) == ("euclidean", 6, False)
        assert torch.equal(oracle[4].linear.weight, theirs(everything)[4].linear.weight)
        assert_close(model.embed(TEXTS, truncate=True), oracle.encode(TEXTS))
    assert "similarity" in tuned.explain("the cat", "the dog")

    bertsmith.finetune(
        rows=rows_for("classify", 30), output=tmp_path / "tuned", model=everything, steps=1, overwrite=True, **QUICK
    )
    assert not [*(tmp_path / "tuned").glob("*sentence*"), *(tmp_path / "tuned").glob("modules.json")]
    assert re.search("prompts.*Dense", caplog.text)


def test_a_frozen_encoder_keeps_the_prompts_and_says_what_it_drops(everything, tmp_path, caplog):
    rows = rows_for("similarity", 30)
    model = bertsmith.finetune(rows=rows, output=tmp_path, model=everything, freeze=True, steps=1, **AS_ENCODER)
    assert_close(model.embed("cat"), model.embed("dog cat", prompt=""))
    assert "prompts" in caplog.text


def test_an_export_has_the_pooling_and_names_the_prompts(tmp_path):
    folder = save_encoder(tmp_path / "model", mode="cls", **ENCODERS["everything"])
    result = ours(folder).export(tmp_path / "onnx")
    assert result["prompts"] == PROMPTS and result["inputs"][-1] == "prompt_length"
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "onnx/tokenizer.json"))
    rows = tokenizer.encode_batch([PROMPTS["query"] + text for text in TEXTS])
    columns = zip(*((row.ids, row.attention_mask, row.type_ids) for row in rows), strict=True)
    lengths = [len(tokenizer.encode(PROMPTS["query"])) - 1] * len(TEXTS)
    feed = {
        key: np.array(values, np.int64) for key, values in zip(result["inputs"], (*columns, lengths), strict=True)
    }
    (found,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(None, feed)
    assert_close(found, theirs(folder).encode(TEXTS, prompt_name="query"))


def test_the_server_takes_the_options_by_request_or_for_all(everything):
    model, oracle = ours(everything), theirs(everything)
    texts = list(filter(None, TEXTS))
    expected = oracle.encode(texts, prompt_name="query", normalize_embeddings=True)
    options = {"truncate": True, "prompt_name": "query"}
    for defaults, asked in ((PromptOptions(), options), (PromptOptions(**options), {})):
        with TestClient(create_app(model, None, defaults)) as client:
            assert_close(client.post("/embed", json={"inputs": texts} | asked).json(), expected)
            response = client.post("/v1/embeddings", json={"input": texts} | asked)
            assert_close([item["embedding"] for item in response.json()["data"]], expected)
            assert re.fullmatch(rf"1 .*vocabulary.*; 1 .*{LENGTH} tokens", response.headers["X-Bertsmith-Notes"])
            inputs = as_inputs(PAIRS)
            found = client.post("/predict", json={"inputs": inputs} | asked).json()
            assert_close(*([r["similarity"] for r in rs] for rs in (found, model.predict(inputs, **options))))

            (rank,) = client.post("/rerank", json={"query": "cat", "texts": [LONG]} | asked).json()
            assert_close(
                rank["score"], oracle.similarity(oracle.encode_query("cat"), oracle.encode_document(LONG)).item()
            )
            unprompted = client.post("/embed", json={"inputs": "cat", "prompt": ""}).json()
            assert_close(unprompted, oracle.encode(["cat"], prompt="", normalize_embeddings=True))
            for mistake in ({"prompt_name": "other"}, {"dimensions": 7}, {"prompt": "a", "prompt_name": "query"}):
                assert client.post("/embed", json={"inputs": "cat"} | mistake).status_code == 422
    with pytest.raises(InputError, match="'other'"):
        create_app(model, None, PromptOptions(prompt_name="other"))


@pytest.mark.parametrize("activation", [torch.nn.Identity, torch.nn.Sigmoid, torch.nn.Tanh])
def test_a_cross_encoder_gives_its_scores(tmp_path, activation):
    folder = save_cross_encoder(tmp_path / "model", activation_fn=activation(), **ENCODERS["default prompt"])
    oracle, model = CrossEncoder(str(folder), device="cpu"), pickle.loads(pickle.dumps(ours(folder)))
    for options in ({}, {"prompt_name": "document"}):
        found = [result["value"] for result in model.predict(as_inputs(PAIRS), truncate=True, **options)]
        assert_close(found, oracle.predict(PAIRS, **options))
    with TestClient(create_app(model)) as client:
        assert "reranker" in client.get("/info").json()["model_type"]
        (rank,) = client.post("/rerank", json={"query": "the dog", "texts": [LONG], "truncate": True}).json()
    assert_close(rank["score"], oracle.predict(PAIRS[1], activation_fn=torch.nn.Sigmoid()))


@pytest.mark.parametrize(
    ("declared", "function"),
    [
        ({}, lambda x: x),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}, torch.sigmoid),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}, torch.sigmoid),
    ],
)
def test_an_older_cross_encoder_has_the_activation_of_its_config_or_none(tmp_path, declared, function):
    network = random_reference(transformers.BertForSequenceClassification, num_labels=1)
    edit_json(save_reference(network, tmp_path) / "config.json", **declared)
    logit = CrossEncoder(str(tmp_path), device="cpu").predict(PAIRS[0], activation_fn=torch.nn.Identity())
    assert_close(ours(tmp_path).predict(as_inputs(PAIRS)[0])["value"], function(torch.tensor(logit)))


@pytest.mark.parametrize(("highest", "kept"), [(1, "Sigmoid"), (5, "Identity")])
def test_fine_tuning_keeps_an_activation_that_can_reach_the_labels(tmp_path, highest, kept):
    start = save_cross_encoder(tmp_path / "model", activation_fn=torch.nn.Sigmoid(), **ENCODERS["default prompt"])
    scores = {"cat": 0.1, "dog": 0.9}
    rows, valid = (
        [
            {"text": f"the {place}", "pair": word, "label": highest * scores[word]}
            for place in own
            for word in scores
        ]
        for own in (PLACES[:6], PLACES[6:])
    )
    options = {"model": start, "task": "regress", "valid": valid, "steps": 120} | QUICK
    model = bertsmith.finetune(rows=rows * 4, output=tmp_path / "tuned", **options)
    assert model.run["metrics"]["rmse"] < 0.15 * highest
    student = bertsmith.distill(
        model, rows=rows * 4, valid=valid, output=tmp_path / "student", steps=1, precision="fp32"
    )
    for own, name in ((model, "tuned"), (student, "student")):
        oracle = CrossEncoder(str(tmp_path / name), device="cpu")
        assert (type(oracle.activation_fn).__name__, oracle.default_prompt_name) == (kept, "query")
        assert_close([r["value"] for r in own.predict(as_inputs(PAIRS), truncate=True)], oracle.predict(PAIRS))


@pytest.mark.parametrize(
    ("file", "changes", "said"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "lasttoken"}, "lasttoken pooling"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, r"cls \+ mean pooling"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "activation mine.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("2_Dense/config.json", {"out_features": 13}, "2_Dense .* is damaged"),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "maxsim"}, "maxsim"),
        ("config_sentence_transformers.json", {"default_prompt_name": "other"}, "default_prompt_name"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "damaged"),
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim"),
    ],
)
def test_an_unsupported_setting_is_refused(everything, tmp_path, file, changes, said):
    edit_json(shutil.copytree(everything, tmp_path / "model") / file, **changes)
    with pytest.raises(InputError, match=said):
        ours(tmp_path / "model").embed("cat")


@pytest.mark.parametrize(
    ("module", "said"),
    [
        ({"type": "sentence_transformers.models.LayerNorm"}, "LayerNorm"),
        ({"type": "mine.Dense"}, "mine.Dense"),
        ({"path": "../base"}, r"\.\./base.*outside"),
        ({"path": None}, "modules.json"),
    ],
)
def test_a_module_that_is_not_run_is_refused(everything, tmp_path, module, said):
    path = shutil.copytree(everything, tmp_path / "model") / "modules.json"
    modules = json.loads(path.read_text(encoding="utf-8"))
    modules[2] |= module
    write(path, json.dumps(modules))
    with pytest.raises(InputError, match=said):
        ours(tmp_path / "model").embed("cat")


def test_an_option_that_cannot_apply_is_refused_by_name(everything, tmp_path):
    model = ours(everything)
    for options, said in (
        ({"prompt_name": "other"}, "'document', 'query'"),
        ({"prompt": "a", "prompt_name": "query"}, "prompt=.*prompt_name="),
        ({"prompt": "cat " * 12}, "half"),
        ({"prompt": 1}, "string"),
    ):
        with pytest.raises(InputError, match=said):
            model.embed("cat", **options)
    for task, kind in (("fill", "MaskedLM"), ("tag", "TokenClassification"), ("choice", "MultipleChoice")):
        folder = save_reference(random_reference(getattr(transformers, f"BertFor{kind}")), tmp_path / task)
        assert re.search(f"--truncate .* {task}", call("predict", folder, "cat", "--truncate").err)
    with pytest.raises(InputError, match=r"prompt= .* fill"):
        ours(tmp_path / "fill").evaluate(texts=["the cat"], prompt="a")


def test_evaluate_takes_the_options(tmp_path):
    model = ours(save_cross_encoder(tmp_path / "model"))
    options = {"truncate": True, "prompt": "milk "}
    values = [result["value"] for result in model.predict(as_inputs(PAIRS), **options)]
    rows = [row | {"label": value} for row, value in zip(as_inputs(PAIRS), values, strict=True)]
    assert (
        model.evaluate(rows=rows, **options)["metrics"]["rmse"]
        < 1e-6
        < model.evaluate(rows=rows)["metrics"]["rmse"]
    )


def test_a_setfit_folder_embeds_and_says_why_it_gives_no_label(everything, tmp_path):
    folder = shutil.copytree(everything, tmp_path / "model")
    write(folder / "model_head.pkl", b"never opened")
    model = ours(folder)
    assert_close(model.embed("cat"), ours(everything).embed("cat"))
    for ask in (lambda: model.predict("cat"), lambda: model.evaluate(rows=rows_for("classify", 9))):
        with pytest.raises(InputError, match="SetFit"):
            ask()


@pytest.mark.parametrize("left", ["1_Pooling", "config_sentence_transformers.json"])
def test_a_folder_that_has_lost_its_list_of_modules_gives_no_vectors(everything, tmp_path, left):
    folder = shutil.copytree(everything, tmp_path / "copy")
    (folder / "modules.json").unlink()
    if left != "1_Pooling":
        for module in folder.glob("[0-9]_*"):
            shutil.rmtree(module)
    with pytest.raises(InputError, match=f"{left} .*modules.json"):
        bertsmith.load(folder).embed("the cat")
