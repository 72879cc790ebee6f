"""What each route takes. Names and defaults are those of Text Embeddings Inference and of OpenAI."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from bertsmith.errors import InputError
from bertsmith.files.inputs import sides_of
from bertsmith.serve import limits
from bertsmith.serve.limits import Refusal


class Predict(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inputs: Any
    task: str | None = None


class Truncating(BaseModel):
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


class Embeddings(BaseModel):
    input: Any
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None


def checked_inputs(given: Any) -> list[Sequence[str]]:
    """One input or a list of them, as the texts of each."""
    listed = given if isinstance(given, list) else [given]
    if len(listed) > limits.MAX_INPUTS:
        raise Refusal(
            413, f"A request may have {limits.MAX_INPUTS:,} inputs, and this has {len(listed):,}. Split it."
        )
    inputs: list[Sequence[str]] = []
    for index, one in enumerate(listed):
        try:
            inputs.append(sides_of(one))
        except InputError as error:
            raise InputError(f"Input {index}: {error}") from None
        # A prompt is read once with each of its endings.
        first, *others = inputs[-1]
        size = (len(first) + 1) * max(1, len(others)) - 1 + sum(map(len, others))
        if size > limits.MAX_CHARACTERS:
            raise Refusal(
                413, f"Input {index} has {size:,} characters, and the limit is {limits.MAX_CHARACTERS:,}."
            )
    return inputs
