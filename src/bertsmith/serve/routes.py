"""What each route does. Anything that may take long is a generator, which the queue runs in turns."""

import time
from base64 import b64encode
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from bertsmith.errors import InputError
from bertsmith.inference.engine import Steps
from bertsmith.inference.loaded import engine_of, predictor_choice
from bertsmith.inference.selection import Selection
from bertsmith.model import Model
from bertsmith.search.relevance import Score, best_first, refuse_reranker, relevance_of
from bertsmith.serve import bodies
from bertsmith.serve import responses as tei
from bertsmith.serve.gate import Metrics
from bertsmith.serve.queue import RequestQueue, Work
from bertsmith.serve.responses import (
    FLOAT_BYTES,
    JsonList,
    LargeResponse,
    check_answer_size,
    checking_predictions,
    encoded,
    json_response,
    shaped,
)
from bertsmith.task_table import PRETRAINING_TASK, TASKS, LabelKind
from bertsmith.tasks.embed import Embed, Vector
from bertsmith.tasks.rerankers import is_reranker
from bertsmith.tasks.task import Task, task_of
from bertsmith.tasks.text_options import PLAIN, TextOptions
from bertsmith.text.readability import why_unreadable

_PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"
_HOW_TO_PAIR = 'To score a pair, send {"inputs": [[text, pair]]}'
_NOT_A_PAIR = f"read as single texts, not as one pair. {_HOW_TO_PAIR}"


def _forms() -> dict[str, dict[str, Any]]:
    """What the page asks for, by task."""
    forms: dict[str, dict[str, Any]] = {PRETRAINING_TASK: {"titles": ["Text, with [MASK] for each word to guess"]}}
    for name, spec in TASKS.items():
        if spec.text_titles:
            forms[name] = {"titles": spec.text_titles, "choices": spec.label is LabelKind.CHOICE}
    return forms


class Routes:
    def __init__(self, model: Model, defaults: TextOptions = PLAIN) -> None:
        self._defaults = defaults
        self._engine = engine_of(model)
        self._bert = self._engine.model
        self._tokenizer = model.tokenizer
        self._name = Path(self._bert.name).resolve().name
        self._info = model.info()
        self._started = int(time.time())
        self._choice = partial(predictor_choice, model)
        head = self._bert.own_head
        self._sides = head.settings.layout.sides if head else None  # None where the model does not say
        if self._bert.cross_encoder.activation:
            self._sides = self._sides or 2
        if defaults.given():  # a mistake shows before the first request
            if head:
                self._choice(None, defaults)
            else:
                self._embedder(defaults)
        self.counts = Metrics()
        self.queue = RequestQueue(self._engine, self.counts.batch_tokens.observe)
        self.counts.waiting.set_function(lambda: self.queue.waiting)

    async def predict(self, body: bodies.Predict) -> Response:
        """A list of results, as `predict --json` gives them."""
        is_own_task = body.task in (None, self._info["task"])
        # A pre-trained model's other tasks take no options, and the server's are meant for its embeddings.
        takes_defaults = body.task == "similarity" or (self._bert.own_head and is_own_task)
        choose = self._choice(body.task, body.text_options(self._defaults if takes_defaults else PLAIN))
        work = Work(body.inputs, self._tokenizer)
        if bodies.is_two_strings(body.inputs) and is_own_task:
            if self._sides == 2 or self._is_reranker:
                raise InputError(
                    f"A list of two strings is two inputs, and this model takes pairs. {_HOW_TO_PAIR}."
                )
            if self._sides is None and tei.is_classifier(self._bert):
                work.remarks[_NOT_A_PAIR] = 2

        def steps() -> Steps[bytearray]:
            results = JsonList()
            selection = Selection(body.min_score, body.top_k)
            sides = iter(work.inputs)
            yield from checking_predictions(work.inputs, choose, self._tokenizer, body.top_k)
            yield from work.answering(
                choose, lambda one: results.append(selection(next(sides), one)), nullable=True
            )
            return results.closed()

        return await self._respond(work, steps())

    async def embed(self, body: bodies.Embed) -> Response:
        """A vector for each input, as Text Embeddings Inference gives them."""
        work = self._work_for_vectors(body.inputs, body.dimensions)

        def steps() -> Steps[bytearray]:
            vectors = JsonList()

            def write(vector: Vector) -> None:
                vectors.append(shaped(vector, body.dimensions, body.normalize).tolist())

            yield from self._embedding(work, body, write)
            return vectors.closed()

        return await self._respond(work, steps())

    async def embeddings(self, body: bodies.Embeddings) -> Response:
        """For OpenAI's clients."""
        work = self._work_for_vectors(body.input, body.dimensions)

        def steps() -> Steps[bytearray]:
            data = JsonList(b'{"object":"list","data":[')

            def write(vector: Vector) -> None:
                unit = shaped(vector, body.dimensions, normalize=True)
                packed = body.encoding_format == "base64"
                embedding = b64encode(unit.astype("<f4").tobytes()).decode() if packed else unit.tolist()
                data.append({"object": "embedding", "index": data.length, "embedding": embedding})

            yield from self._embedding(work, body, write)
            usage = {"prompt_tokens": work.tokens, "total_tokens": work.tokens}
            return data.closed(b'],"model":%b,"usage":%b}' % (encoded(self._name), encoded(usage)))

        return await self._respond(work, steps())

    async def similarity(self, body: bodies.Similarity) -> Response:
        """The cosine of each sentence to the source sentence, as Text Embeddings Inference gives them."""
        refuse_reranker(self._bert)
        texts = [body.inputs.source_sentence, *body.inputs.sentences]
        work = Work(texts, self._tokenizer, lambda index: f"Sentence {index - 1}" if index else "source_sentence")

        def steps() -> Steps[bytes]:
            vectors: list[Vector] = []
            yield from self._embedding(work, body, lambda vector: vectors.append(shaped(vector, None, True)))
            source, *others = vectors
            return encoded([float(source @ other) for other in others])

        return await self._respond(work, steps())

    async def rerank(self, body: bodies.Rerank) -> Response:
        """The texts' indices and scores, best first, as Text Embeddings Inference gives them."""
        relevance = relevance_of(self._bert, body.text_options(self._defaults), self._own_task)
        work = Work([[body.query, text] for text in body.texts], self._tokenizer)

        def steps() -> Steps[bytes]:
            if reason := why_unreadable(self._tokenizer, body.query):
                raise InputError(f"query: {reason}")
            scores: list[Score] = []
            yield from work.answering(lambda _: relevance, scores.append, nullable=True)
            ranks: list[dict[str, Any]] = []
            for index in best_first(scores)[: body.most_ranks]:
                ranks.append({"index": index, "score": scores[index].given(body.raw_scores)})
                if scores[index].reason:
                    ranks[-1]["reason"] = scores[index].reason
                if body.return_text:
                    ranks[-1]["text"] = body.texts[index]
            return encoded(ranks)

        return await self._respond(work, steps())

    async def tokenize(self, body: bodies.Tokenize) -> Response:
        """A list of tokens for each text, as Text Embeddings Inference gives them."""
        work = Work(body.inputs, self._tokenizer)
        if any(len(sides) > 1 for sides in work.inputs):
            raise InputError("/tokenize takes a text or a list of texts, and no pairs or choices.")
        texts = [text for (text,) in work.inputs]
        return await self._respond(work, tei.tokenizing(texts, self._tokenizer, body.add_special_tokens))

    async def by_model_type(self, body: dict[str, Any]) -> Response:
        """For `huggingface_hub.InferenceClient`. Takes the body of /rerank or /similarity, or else `inputs`: a
        classifier gives their labels, and any other model their vectors."""
        inputs = body.get("inputs")
        if "query" in body:
            return await self.rerank(bodies.parsed(bodies.Rerank, body))
        if isinstance(inputs, dict) and "source_sentence" in inputs:
            return await self.similarity(bodies.parsed(bodies.Similarity, body))
        if tei.is_classifier(self._bert):
            # TEI gives one input a flat list. `InferenceClient`, which always sends `parameters`, needs it nested.
            return await self._classify(bodies.parsed(bodies.Classify, body), body.get("parameters") is not None)
        return await self.embed(bodies.parsed(bodies.Embed, body))

    async def models(self) -> Response:
        """For OpenAI's clients."""
        model = {"id": self._name, "object": "model", "created": self._started, "owned_by": "bertsmith"}
        return json_response({"object": "list", "data": [model]})

    async def info(self) -> Response:
        return json_response(self._description)

    async def health(self) -> Response:
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self.counts.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(self) -> Response:
        page = (files(__package__) / "page.html").read_bytes().replace(b"__FORMS__", encoded(_forms()))
        return Response(page, media_type="text/html", headers={"Content-Security-Policy": _PAGE_POLICY})

    @cached_property
    def _description(self) -> dict[str, Any]:
        length = self._embedder(PLAIN).length if tei.is_embedder(self._bert) else self._info["max_length"]
        for_tei = tei.described(self._engine, self._name, length, self.queue.batch_tokens, self._defaults.truncate)
        for_page = {"model": self._name, "texts": self._sides, "reranker": self._is_reranker}
        return for_tei | self._info | for_page | {"mask_token": self._tokenizer.vocabulary.specials.mask}

    @property
    def _is_reranker(self) -> bool:
        """A third-party model with one output is taken for one, unless its config calls it a regressor."""
        head = self._bert.own_head
        says_regression = self._bert.network.config.stored_config.get("problem_type") == "regression"
        return head is not None and is_reranker(head.settings) and (self._sides == 2 or not says_regression)

    @cached_property
    def _own_task(self) -> Task | None:
        return task_of(self._bert) if self._bert.own_head else None

    def _embedder(self, options: TextOptions) -> Embed:
        """The embedder leaves normalising to the request."""
        pooling = replace(self._bert.pooling(), normalize=False)
        return Embed.of(replace(self._bert, pooling=lambda: pooling), options)

    def _work_for_vectors(self, given: Any, dimensions: int | None) -> Work:
        refuse_reranker(self._bert)
        work = Work(given, self._tokenizer)
        width = self._embedder(PLAIN).width
        if any(len(sides) > 2 for sides in work.inputs):
            raise InputError("Choices are for /predict. Give each text by itself.")
        if dimensions and dimensions > width:
            raise InputError(f"This model's vectors have {width} dimensions, not {dimensions}.")
        check_answer_size(len(work.inputs) * (dimensions or width) * FLOAT_BYTES)
        return work

    def _embedding(self, work: Work, body: bodies.TextBody, take: Callable[[Vector], None]) -> Steps[None]:
        embedder = self._embedder(body.text_options(self._defaults))
        yield from work.answering(lambda _: embedder, take)

    async def _classify(self, body: bodies.Classify, always_nested: bool) -> Response:
        is_pair = bodies.is_two_strings(body.inputs) and self._sides != 1
        if is_pair and always_nested and not (self._sides or self._is_reranker):
            raise InputError(
                "Two strings are a pair to TEI, and two texts to the Inference API, whose `parameters` this has. "
                f"{_HOW_TO_PAIR}, and for two texts [[first], [second]]."
            )
        listed = body.inputs if isinstance(body.inputs, list) and not is_pair else [body.inputs]
        # In TEI's batches, a single text is a list of one.
        work = Work([one[0] if isinstance(one, list) and len(one) == 1 else one for one in listed], self._tokenizer)
        if any(len(sides) > 2 for sides in work.inputs):
            raise InputError("Choices are for /predict. Give each text by itself.")
        work.remarks["given as two strings, and read as a pair"] += is_pair
        assert self._own_task is not None
        task = self._own_task.with_options(body.text_options(self._defaults))
        scorer = tei.LabelScores(task, body.function, body.top_k, body.min_score)
        one_result = [{"label": label, "score": 0} for label in scorer.labels[: body.top_k]]
        check_answer_size(len(work.inputs) * (len(encoded(one_result)) + FLOAT_BYTES * len(one_result)))
        is_flat = not always_nested and (is_pair or not isinstance(body.inputs, list))

        def steps() -> Steps[bytearray]:
            results = JsonList(b"" if is_flat else b"[")
            yield from work.answering(lambda _: scorer, results.append)
            return results.closed(b"" if is_flat else b"]")

        return await self._respond(work, steps())

    async def _respond(self, work: Work, steps: Steps[bytes | bytearray]) -> Response:
        body = await self.queue.run(steps, work.characters)
        for remark, count in (+work.remarks).items():
            self.counts.remarks.labels(remark).inc(count)
        notes = work.notes()
        return LargeResponse(body, {"X-Bertsmith-Notes": notes} if notes else {})
