"""What each route does. Whatever may take long is a generator, which the queue runs in turns."""

import time
from base64 import b64encode
from collections.abc import Callable
from functools import cached_property
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, generate_latest

from bertsmith import __version__
from bertsmith.errors import InputError
from bertsmith.inference.engine import Job
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inference.predict import filter_prediction
from bertsmith.notes import Event
from bertsmith.search.ranking import Score, best_first, scorer_for
from bertsmith.serve import bodies, responses
from bertsmith.serve.queue import MAX_WAITING_REQUESTS, RequestQueue, Work
from bertsmith.serve.responses import JsonList, dump_json, json_response
from bertsmith.task_table import PRETRAINING_TASK, TASKS, LabelKind
from bertsmith.tasks.embed import Embed, Vector, unit
from bertsmith.tasks.predictor import PLAIN, Steps, TextOptions
from bertsmith.tasks.rerankers import is_reranker, is_sentence_encoder
from bertsmith.tasks.task import SequenceTask
from bertsmith.text.tokenizer import why_unreadable

_PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"
_TEI_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_HOW_TO_PAIR = 'To score a pair, send {"inputs": [[text, pair]]}'
_NOT_A_PAIR = Event("not_a_pair", "{counted} {were} read as single texts, not as one pair. {detail}.")
_READ_AS_PAIR = Event("read_as_pair", "{counted} {were} given as two strings, and read as a pair.")


class Routes:
    def __init__(self, model: LoadedModel, defaults: TextOptions) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._defaults = defaults
        self._name = Path(model.bert.name).resolve().name
        self._info = model.info()
        self._started = int(time.time())

        head = model.head.settings if model.head else None
        # How many texts an input has, or None where the model does not say. Only a cross-encoder has an activation.
        self._text_count = (head.layout.sides if head else None) or (
            2 if model.bert.cross_encoder.activation else None
        )
        # To TEI, any model that scores a whole text or pair is a classifier.
        self._is_classifier = bool(head and head.spec.problem_type)
        # A third-party model with one output is taken for a reranker, unless its config calls it a regressor.
        says_regression = model.bert.network.config.stored_config.get("problem_type") == "regression"
        self._is_reranker = bool(head and is_reranker(head) and (self._text_count == 2 or not says_regression))
        if defaults != PLAIN and head:  # so that a mistake shows before the first request
            model.task(defaults)
        elif defaults != PLAIN:
            Embed(model.bert, defaults)

        self.registry = CollectorRegistry()
        self.queue = RequestQueue(model.engine, self.registry)
        self._events = Counter("bertsmith_remarks", "Long or odd inputs.", ["remark"], registry=self.registry)

    def add_to(self, app: FastAPI) -> None:
        app.post("/predict")(self.predict)
        app.post("/embed")(self.embed)
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            app.post(path)(self.rerank)
        app.post("/similarity")(self.similarity)
        app.post("/tokenize")(self.tokenize)
        app.post("/")(self.by_model_type)
        app.post("/embeddings")(self.embeddings)
        app.post("/v1/embeddings")(self.embeddings)
        app.get("/v1/models")(self.models)
        app.get("/info")(self.info)
        app.get("/health")(self.health)
        app.head("/health", include_in_schema=False)(self.health)
        app.get("/metrics")(self.metrics)
        app.get("/", include_in_schema=False)(self.page)

    async def predict(self, body: bodies.Predict) -> Response:
        """A list of predictions, as `predict --json` gives them."""
        is_own_task = body.task in (None, self._info["task"])
        # A pre-trained model's other tasks take no options, and the server's are meant for its embeddings.
        takes_defaults = body.task == "similarity" or (self._model.head and is_own_task)
        choose = self._model.chooser(body.task, body.text_options(self._defaults if takes_defaults else PLAIN))
        work = Work(body.inputs, self._tokenizer)
        if bodies.is_two_strings(body.inputs) and is_own_task:
            if self._text_count == 2 or self._is_reranker:
                raise InputError(f"A list of two strings is two inputs. This model takes pairs. {_HOW_TO_PAIR}.")
            if self._text_count is None and self._is_classifier:
                work.counts[_NOT_A_PAIR.about(_HOW_TO_PAIR)] = 2
        results = JsonList()

        def write(job: Job) -> None:
            results.append(filter_prediction(job.prediction, job.texts, body.min_score, body.top_k))

        check = responses.check_predictions_size(work.inputs, choose, self._tokenizer, body.top_k)
        await self.queue.run(work, chain(check, work.predict(choose, write, nullable=True)))
        return self._respond(work, results.close())

    async def embed(self, body: bodies.Embed) -> Response:
        """A vector for each input, as Text Embeddings Inference gives them."""
        work = Work(body.inputs, self._tokenizer)
        results = JsonList()

        def write(vector: Vector) -> None:
            results.append((unit(vector) if body.normalize else vector).tolist())

        await self._embed(work, body, body.dimensions, write)
        return self._respond(work, results.close())

    async def embeddings(self, body: bodies.Embeddings) -> Response:
        """For OpenAI's clients."""
        work = Work(body.input, self._tokenizer)
        data = JsonList(b'{"object":"list","data":[')

        def write(vector: Vector) -> None:
            vector = unit(vector)
            is_packed = body.encoding_format == "base64"
            embedding = b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector.tolist()
            data.append({"object": "embedding", "index": data.length, "embedding": embedding})

        await self._embed(work, body, body.dimensions, write)
        usage = dump_json({"prompt_tokens": work.tokens, "total_tokens": work.tokens})
        return self._respond(work, data.close(b'],"model":%b,"usage":%b}' % (dump_json(self._name), usage)))

    async def similarity(self, body: bodies.Similarity) -> Response:
        """The cosine of each sentence to the source sentence, as Text Embeddings Inference gives them."""
        texts = [body.inputs.source_sentence, *body.inputs.sentences]
        work = Work(texts, self._tokenizer, lambda index: f"Sentence {index - 1}" if index else "source_sentence")
        vectors: list[Vector] = []
        await self._embed(work, body, None, lambda vector: vectors.append(unit(vector)))
        return self._respond(work, dump_json([float(vectors[0] @ other) for other in vectors[1:]]))

    async def rerank(self, body: bodies.Rerank) -> Response:
        """Indices and scores, best first: in TEI's form for `texts`, and in Cohere's for `documents`."""
        scorer = scorer_for(self._model.bert, body.text_options(self._defaults))
        work = Work([[body.query, text] for text in body.candidates], self._tokenizer)
        scores: list[Score] = []

        def steps() -> Steps[None]:
            if reason := why_unreadable(self._tokenizer, body.query):
                raise InputError(f"query: {reason}")
            yield from work.predict(lambda _: scorer, lambda job: scores.append(job.prediction), nullable=True)

        await self.queue.run(work, steps())
        if body.documents is not None:
            usage = {"prompt_tokens": work.tokens, "total_tokens": work.tokens}
            content = {"model": self._name, "results": _cohere_results(body, scores), "usage": usage}
            return self._respond(work, dump_json(content))
        ranks: list[dict[str, Any]] = []
        for index in best_first(scores)[: body.max_ranks]:
            score = scores[index]
            ranks.append({"index": index, "score": score.value(body.raw_scores)})
            if score.reason:
                ranks[-1]["reason"] = score.reason
            if body.return_text:
                ranks[-1]["text"] = body.candidates[index]
        return self._respond(work, dump_json(ranks))

    async def tokenize(self, body: bodies.Tokenize) -> Response:
        """A list of tokens for each text, as Text Embeddings Inference gives them."""
        work = Work(body.inputs, self._tokenizer)
        if any(len(texts) > 1 for texts in work.inputs):
            raise InputError("/tokenize takes a text or a list of texts, and no pairs or choices.")
        results = JsonList()
        texts = [text for (text,) in work.inputs]
        await self.queue.run(work, responses.write_tokens(results, texts, self._tokenizer, body.add_special_tokens))
        return self._respond(work, results.close())

    async def by_model_type(self, body: dict[str, Any]) -> Response:
        """For `huggingface_hub.InferenceClient`. Takes the body of /rerank or /similarity, or else `inputs`: a
        classifier gives their labels, and any other model their vectors."""
        inputs = body.get("inputs")
        if "query" in body:
            return await self.rerank(bodies.Rerank.parse(body))
        if isinstance(inputs, dict) and "source_sentence" in inputs:
            return await self.similarity(bodies.Similarity.parse(body))
        if self._is_classifier:
            # TEI gives one input a flat list. `InferenceClient`, which always sends `parameters`, needs it nested.
            return await self._classify(bodies.Classify.parse(body), body.get("parameters") is not None)
        return await self.embed(bodies.Embed.parse(body))

    async def models(self) -> Response:
        """For OpenAI's clients."""
        model = {"id": self._name, "object": "model", "created": self._started, "owned_by": "bertsmith"}
        return json_response({"object": "list", "data": [model]})

    async def info(self) -> Response:
        return json_response(self._description)

    async def health(self) -> Response:
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(self) -> Response:
        forms: dict[str, Any] = {PRETRAINING_TASK: {"titles": ["Text, with [MASK] for each word to guess"]}}
        for name, spec in TASKS.items():
            if spec.text_titles:
                forms[name] = {"titles": spec.text_titles, "choices": spec.label is LabelKind.CHOICE}
        page = (files(__package__) / "page.html").read_bytes().replace(b"__FORMS__", dump_json(forms))
        return Response(page, media_type="text/html", headers={"Content-Security-Policy": _PAGE_POLICY})

    @cached_property
    def _description(self) -> dict[str, Any]:
        """The keys of TEI's `/info`, those of `Model.info`, and what the page needs."""
        model = self._model
        length = self._info["max_length"]
        model_type: dict[str, Any]
        if model.head is None or is_sentence_encoder(model.bert):
            embedder = Embed(model.bert)
            model_type, length = {"embedding": {"pooling": embedder.pooling.mode}}, embedder.length
        elif self._is_classifier:
            labels = dict(enumerate(responses.label_names(model.task())))
            scores_pairs = not model.head.settings.labels and model.head.settings.layout.sides != 1
            names = {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
            model_type = {"reranker" if scores_pairs or self._is_reranker else "classifier": names}
        else:
            model_type = {model.head.settings.spec.pipeline: {}}  # TEI lacks it, so it has its `transformers` name
        return {
            "model_id": self._name,
            "model_sha": None,
            "model_dtype": _TEI_DTYPES.get(model.hardware.precision, model.hardware.precision),
            "model_type": model_type,
            "max_concurrent_requests": MAX_WAITING_REQUESTS,
            "max_input_length": length,
            "max_batch_tokens": self.queue.batch_tokens,
            "max_batch_requests": None,
            "max_client_batch_size": bodies.MAX_INPUTS,
            "auto_truncate": self._defaults.truncate,
            "tokenization_workers": 1,
            "version": __version__,
            "sha": None,
            "docker_label": None,
            **self._info,
            "model": self._name,
            "texts": self._text_count,
            "reranker": self._is_reranker,
            "mask_token": model.tokenizer.vocabulary.specials.mask,
        }

    async def _embed(
        self, work: Work, body: bodies.TextBody, dimensions: int | None, take: Callable[[Vector], None]
    ) -> None:
        """Hands `take` each input's embedding, cut to `dimensions` and not normalised."""
        embedder = self._model.embedder(body.text_options(self._defaults), normalize=False)
        _refuse_choices(work)
        if dimensions and dimensions > embedder.width:
            raise InputError(f"This model's vectors have {embedder.width} dimensions, not {dimensions}.")
        if not isinstance(body, bodies.Similarity):
            responses.check_response_size(len(work.inputs) * (dimensions or embedder.width) * responses.FLOAT_BYTES)
        await self.queue.run(work, work.predict(lambda _: embedder, lambda job: take(job.prediction[:dimensions])))

    async def _classify(self, body: bodies.Classify, always_nested: bool) -> Response:
        is_pair = bodies.is_two_strings(body.inputs) and self._text_count != 1
        if is_pair and always_nested and not (self._text_count or self._is_reranker):
            raise InputError(
                "Two strings are a pair to TEI, and two texts to the Inference API, whose `parameters` this has. "
                f"{_HOW_TO_PAIR}, and for two texts [[first], [second]]."
            )
        is_single_input = is_pair or not isinstance(body.inputs, list)
        listed = [body.inputs] if is_single_input else body.inputs
        # In TEI's batches, a single text is a list of one.
        work = Work([one[0] if isinstance(one, list) and len(one) == 1 else one for one in listed], self._tokenizer)
        _refuse_choices(work)
        work.counts[_READ_AS_PAIR] += is_pair
        task = self._model.task(body.text_options(self._defaults))
        assert isinstance(task, SequenceTask)
        scores = responses.LabelScores(task, body)
        responses.check_response_size(len(work.inputs) * scores.bytes_per_input())
        opening, closing = (b"", b"") if is_single_input and not always_nested else (b"[", b"]")
        results = JsonList(opening)
        await self.queue.run(work, work.predict(lambda _: scores, lambda job: results.append(job.prediction)))
        return self._respond(work, results.close(closing))

    def _respond(self, work: Work, body: bytes | bytearray) -> Response:
        notes = []
        for event, count in (+work.counts).items():
            self._events.labels(event.code).inc(count)
            notes.append(event.sentence(count, "input").removesuffix("."))
        return responses.LargeResponse(body, {"X-Bertsmith-Notes": "; ".join(notes)} if notes else {})


def _cohere_results(body: bodies.Rerank, scores: list[Score]) -> list[dict[str, Any]]:
    """These clients take no null, so a document with no score gets 0, or the lowest score if that is lower."""
    values = [score.value(body.raw_scores) for score in scores]
    lowest = min([0.0, *filter(None, values)])
    results = []
    for index in best_first(scores)[: body.max_ranks]:
        result: dict[str, Any] = {"index": index, "relevance_score": values[index]}
        if reason := scores[index].reason:
            result |= {"relevance_score": lowest, "reason": reason}
        if body.return_documents:
            result["document"] = {"text": body.candidates[index]}
        results.append(result)
    return results


def _refuse_choices(work: Work) -> None:
    if any(len(texts) > 2 for texts in work.inputs):
        raise InputError("Choices are for /predict. Give each text by itself.")
