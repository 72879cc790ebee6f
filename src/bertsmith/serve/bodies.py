"""What each route takes. Names and defaults are those of Text Embeddings Inference and of OpenAI."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, model_validator

from bertsmith.data.inputs import sides_of
from bertsmith.disk.limits import TOO_DEEP, is_too_deep
from bertsmith.errors import InputError
from bertsmith.serve import limits
from bertsmith.serve.limits import Refusal, characters_of, check_size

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


class Predict(Body):
    model_config = ConfigDict(extra="forbid")

    inputs: Any
    task: str | None = None


class Truncating(Body):
    truncate: bool | None = False
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"


class Embed(Truncating):
    inputs: Any
    normalize: bool = True
    dimensions: PositiveInt | None = None
    prompt_name: None = None


class Rerank(Truncating):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False
    top_n: PositiveInt | None = None


class Sentences(BaseModel):
    source_sentence: str
    sentences: list[str]


class SimilarityParameters(Truncating):
    prompt_name: None = None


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


class Classify(Truncating):
    inputs: Any
    raw_scores: bool = False
    parameters: ClassifyParameters | None = None


class Embeddings(Body):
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
