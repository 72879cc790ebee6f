"""What each route takes. Names and defaults are those of Text Embeddings Inference and of OpenAI."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from bertsmith.data.inputs import sides_of
from bertsmith.disk.limits import TOO_DEEP, is_too_deep
from bertsmith.errors import InputError
from bertsmith.serve import limits
from bertsmith.serve.limits import Refusal, characters_of, check_size
from bertsmith.store.head import MAX_LABELS
from bertsmith.tasks.text_options import TextOptions

_TOKEN_IDS = (
    "Send each text as a string: token ids are not taken. "
    "With LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False."
)


class Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _refuse_deep(cls, given: Any) -> Any:
        if is_too_deep(given):
            raise Refusal(400, f"The body is {TOO_DEEP}.")
        return given


AnyBody = TypeVar("AnyBody", bound=Body)


class TextBody(Body):
    """What is left out follows the server's own options."""

    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    prompt: str | None = Field(default=None, max_length=limits.MAX_PROMPT_CHARACTERS)
    prompt_name: str | None = None

    def options(self, defaults: TextOptions) -> TextOptions:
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
    model_config = ConfigDict(extra="forbid")

    inputs: Any
    task: str | None = None
    min_score: float | None = Field(default=None, ge=0, le=1)
    top_k: PositiveInt | None = Field(default=None, le=MAX_LABELS)


class Embed(TextBody):
    inputs: Any
    normalize: bool = True
    dimensions: PositiveInt | None = None


class Rerank(TextBody):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False
    top_n: PositiveInt | None = Field(default=None, validation_alias=AliasChoices("top_n", "top_k"))


class Sentences(BaseModel):
    source_sentence: str
    sentences: list[str]


class SimilarityParameters(TextBody):
    pass


class Similarity(Body):
    inputs: Sentences
    parameters: SimilarityParameters | None = None


class Tokenize(Body):
    inputs: Any
    add_special_tokens: bool = True
    prompt_name: None = None


class ClassifyParameters(BaseModel):
    top_k: PositiveInt | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class Classify(TextBody):
    model_config = ConfigDict(extra="allow")  # so that the answer can name what was not read

    inputs: Any
    raw_scores: bool = False
    parameters: ClassifyParameters | None = None


class Embeddings(TextBody):
    input: Any
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None


def parsed(kind: type[AnyBody], body: dict[str, Any]) -> AnyBody:
    """Parses the body of the route that takes bodies of several kinds."""
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def is_two_strings(given: Any) -> bool:
    return isinstance(given, list) and len(given) == 2 and all(isinstance(one, str) for one in given)


def checked_inputs(given: Any) -> list[Sequence[str]]:
    """One input or a list of them, as the texts of each."""
    listed = given if isinstance(given, list) else [given]
    first = listed[0] if listed else None
    if any(isinstance(item, int) for item in (first[:1] if isinstance(first, list) else [first])):
        raise InputError(_TOKEN_IDS)
    check_size("The request", len(listed), "inputs", limits.MAX_INPUTS)
    inputs: list[Sequence[str]] = []
    for index, one in enumerate(listed):
        try:
            inputs.append(sides_of(one))
        except InputError as error:
            raise InputError(f"Input {index}: {error}") from None
        check_size(f"Input {index}", len(inputs[-1]) - 1, "choices", limits.MAX_CHOICES)
        check_size(f"Input {index}", characters_of(inputs[-1]), "characters", limits.MAX_INPUT_CHARACTERS)
    check_size("The request", sum(map(characters_of, inputs)), "characters", limits.MAX_REQUEST_CHARACTERS)
    return inputs
