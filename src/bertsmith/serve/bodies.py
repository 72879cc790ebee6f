"""What each route takes, and the limits on it. Names and defaults are those of TEI, OpenAI and Cohere."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator
from starlette.exceptions import HTTPException

from bertsmith.checkpoint.head import MAX_LABELS
from bertsmith.errors import InputError
from bertsmith.files.lines import TOO_DEEP, is_too_deep
from bertsmith.inputs import segments_of, unused_keys
from bertsmith.tasks.predictor import TextOptions

MAX_INPUTS = 2048
MAX_CHOICES = 10_000
MAX_INPUT_CHARACTERS = 200_000
MAX_PROMPT_CHARACTERS = 2_000
MAX_REQUEST_CHARACTERS = 4_000_000
_TOKEN_IDS = (
    "Send each text as a string: token ids are not taken. "
    "With LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False."
)


class Strict(BaseModel):
    """An unknown key is refused, as it may be a misspelt one."""

    model_config = ConfigDict(extra="forbid")


class HostingOptions(Strict):
    """Older clients of Hugging Face's Inference API send these. The model is loaded, and nothing is cached."""

    wait_for_model: bool = True
    use_cache: bool = False


class Body(Strict):
    model: str | None = None  # any name means the one that is served
    options: HostingOptions | None = None
    parameters: dict[str, Any] | None = None  # for the schema: its keys move to the top

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        """A key may be at the top, as in TEI, or in `parameters`, as in the Inference API. Null means absent."""
        if is_too_deep(given):
            raise HTTPException(400, f"The body is {TOO_DEEP}.")
        if not isinstance(given, dict):
            return given
        keys = {key: value for key, value in given.items() if value is not None}
        parameters = keys.pop("parameters", {})
        if not isinstance(parameters, dict):
            raise HTTPException(422, 'parameters must be an object, such as {"truncate": true}.')
        for key, value in parameters.items():
            if value is not None and keys.setdefault(key, value) != value:
                raise HTTPException(422, f"{key[:80]} differs inside and outside parameters. Give it once.")
        if unknown := [key for key in keys if key not in cls.model_fields or key == "parameters"]:
            known = ", ".join(sorted(cls.model_fields.keys() - Body.model_fields.keys()))
            raise HTTPException(422, f"{unknown[0][:80]!r} is not a key of this request. It takes {known}.")
        return keys

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        """For the route that takes bodies of several kinds."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from None


class TextBody(Body):
    """A key that is left out takes the server's default."""

    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    prompt: str | None = Field(default=None, max_length=MAX_PROMPT_CHARACTERS)
    prompt_name: str | None = None

    def text_options(self, defaults: TextOptions) -> TextOptions:
        if self.prompt is not None and self.prompt_name is not None:
            raise InputError("Give only one of prompt and prompt_name.")
        options = defaults
        if self.truncate is not None:
            options = replace(options, truncate=self.truncate)
        if self.truncation_direction is not None:
            options = replace(options, keep_end=self.truncation_direction.lower() == "left")
        if self.prompt is not None or self.prompt_name is not None:
            options = replace(options, prompt=self.prompt, prompt_name=self.prompt_name)
        return options


class Predict(TextBody):
    inputs: Any
    task: str | None = None
    min_score: float | None = Field(default=None, ge=0, le=1)
    top_k: PositiveInt | None = Field(default=None, le=MAX_LABELS)


class Embed(TextBody):
    inputs: Any
    normalize: bool = True
    dimensions: PositiveInt | None = None
    encoding_format: Literal["float"] = "float"


class Document(BaseModel):
    """Its other keys are the client's own."""

    text: str


class Rerank(TextBody):
    """TEI's form has `texts`, and that of Cohere and Jina has `documents`."""

    query: str
    texts: list[str] | None = None
    documents: list[str | Document] | None = None
    raw_scores: bool = False
    return_text: bool = False
    top_n: PositiveInt | None = None
    top_k: PositiveInt | None = None  # another name for it
    return_documents: bool = False
    # Cohere's limits on a document, which is read whole here.
    max_tokens_per_doc: int | None = None
    max_chunks_per_doc: int | None = None

    @cached_property
    def candidates(self) -> list[str]:
        if (self.texts is None) == (self.documents is None):
            raise InputError("Give either texts or documents, as a list of strings.")
        return [one if isinstance(one, str) else one.text for one in self.texts or self.documents or ()]

    @property
    def max_ranks(self) -> int | None:
        return min(filter(None, (self.top_n, self.top_k)), default=None)


class Sentences(Strict):
    source_sentence: str
    sentences: list[str]


class Similarity(TextBody):
    inputs: Sentences


class Tokenize(Body):
    inputs: Any
    add_special_tokens: bool = True


class Classify(TextBody):
    inputs: Any
    raw_scores: bool = False
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None
    min_score: float | None = Field(default=None, ge=0, le=1)
    top_k: PositiveInt | None = None

    @property
    def function(self) -> str | None:
        if self.raw_scores and self.function_to_apply not in (None, "none"):
            raise InputError("Give only one of raw_scores and function_to_apply.")
        return "none" if self.raw_scores else self.function_to_apply


class Embeddings(TextBody):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    user: str | None = None  # OpenAI's tag for its own records


def is_two_strings(given: Any) -> bool:
    return isinstance(given, list) and len(given) == 2 and all(isinstance(one, str) for one in given)


def validate_inputs(given: Any) -> list[Sequence[str]]:
    """Returns the texts of each input, from one input or a list of them."""
    listed = given if isinstance(given, list) else [given]
    first = listed[0] if listed else None
    if any(isinstance(item, int) for item in (first[:1] if isinstance(first, list) else [first])):
        raise InputError(_TOKEN_IDS)
    check_size("The request", len(listed), "inputs", MAX_INPUTS)
    inputs: list[Sequence[str]] = []
    for index, one in enumerate(listed):
        if keys := unused_keys(one):
            raise InputError(f"Input {index}: {keys[0][:80]!r} is not read. Give text, with pair or choices.")
        try:
            inputs.append(segments_of(one))
        except InputError as error:
            raise InputError(f"Input {index}: {error}") from None
        check_size(f"Input {index}", len(inputs[-1]) - 1, "choices", MAX_CHOICES)
        check_size(f"Input {index}", count_characters(inputs[-1]), "characters", MAX_INPUT_CHARACTERS)
    check_size("The request", sum(map(count_characters, inputs)), "characters", MAX_REQUEST_CHARACTERS)
    return inputs


def count_characters(texts: Sequence[str]) -> int:
    """A prompt counts once for each of its choices, even for an empty one."""
    first, *others = texts
    return (len(first) + 1) * max(1, len(others)) - 1 + sum(map(len, others))


def check_size(what: str, size: int, unit: str, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"{what} has {size:,} {unit}, and the limit is {limit:,}. Split it.")
