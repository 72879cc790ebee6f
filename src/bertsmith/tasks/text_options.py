"""What may be done to a text before it is embedded or scored: a prompt in front, and a cut at the end."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.sbert import Prompts
from bertsmith.errors import InputError
from bertsmith.options import PromptOptions
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.template import trim_sides


@dataclass(frozen=True)
class TextOptions:
    truncate: bool = False
    prompt: str | None = None
    prompt_name: str | None = None
    keep_end: bool | None = None  # of a text that is cut. By default, as the model's tokenizer says
    query_only: bool = False  # the prompt is for a search's query, and not for its documents
    document_prompt: str | None = None

    @staticmethod
    def of(given: PromptOptions) -> "TextOptions":
        document_prompt = getattr(given, "document_prompt", None)
        return TextOptions(given.truncate, given.prompt, given.prompt_name, document_prompt=document_prompt)

    def __post_init__(self) -> None:
        prompts = {"--prompt": self.prompt, "--prompt-name": self.prompt_name}
        for flag, value in (prompts | {"--document-prompt": self.document_prompt}).items():
            if not isinstance(value, str | None):
                raise InputError(f"{flag} must be a string, not {repr(value)[:60]}.")
        if self.prompt is not None and self.prompt_name is not None:
            raise InputError("Give only one of --prompt and --prompt-name.")

    def for_queries(self, prompts: Prompts) -> "TextOptions":
        return self if self._names_a_prompt else replace(self, prompt=prompts.for_queries)

    def for_documents(self, prompts: Prompts) -> "TextOptions":
        if self.document_prompt is not None:
            return replace(self, prompt=self.document_prompt, prompt_name=None)
        if self._names_a_prompt and not self.query_only:
            return self
        return replace(self, prompt=prompts.for_documents, prompt_name=None)

    @property
    def _names_a_prompt(self) -> bool:
        return self.prompt is not None or self.prompt_name is not None

    def given(self) -> list[str]:
        """The flags of those that are set."""
        flags = {"--truncate": self.truncate or None, "--prompt": self.prompt, "--prompt-name": self.prompt_name}
        return [flag for flag, value in flags.items() if value is not None]

    def refuse_document_prompt(self) -> None:
        if self.document_prompt is not None:
            raise InputError("--document-prompt is for a sentence encoder, on queries and documents.")

    def refuse(self, task: str) -> None:
        """For a task that takes none of them."""
        self.refuse_document_prompt()
        if flags := self.given():
            raise InputError(
                f"{' and '.join(flags)} cannot apply to the task {task}. These options are for embeddings, and for "
                "the tasks similarity, classify, multilabel and regress."
            )


PLAIN = TextOptions()


class Prepared(NamedTuple):
    prompt: list[int]  # to go in front of the first side, in every window
    sides: list[list[int]]


class TextPreparer:
    """From texts to their token ids, for a window of `length` tokens."""

    def __init__(self, model: TrainedBert, prompts: Prompts, length: int, options: TextOptions = PLAIN) -> None:
        tokenizer = model.tokenizer
        self._template, self._length, self._truncate = tokenizer.template, length, options.truncate
        declared_left = tokenizer.vocabulary.settings.get("truncation_side") == "left"
        self._keep_end = declared_left if options.keep_end is None else options.keep_end
        if options.prompt_name is not None:
            self.prompt = prompts.named(options.prompt_name, model.name)
        else:
            self.prompt = prompts.default if options.prompt is None else options.prompt
        self.prompt_ids = tokenizer.pieces([self.prompt])[0] if self.prompt else []
        if self.prompt_ids and 2 * len(self.prompt_ids) > self._template.room(length, 2):
            raise InputError(
                f"The prompt has {len(self.prompt_ids):,} tokens, and may take up to half of the window of "
                f"{length:,}. Give --prompt a shorter one."
            )

    def __call__(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> Prepared:
        # Together, because the end of the prompt and the start of the text may make one token.
        pieces = tokenizer.pieces([self.prompt + sides[0], *sides[1:]] if self.prompt else sides)
        lengths = [len(ids) for ids in pieces]
        room = self._template.room(self._length, len(sides))
        if sum(lengths) <= room:
            return Prepared([], pieces)
        if self._truncate:
            remarks[cut_to(self._length)] += 1
            kept = zip(pieces, trim_sides(lengths, room), strict=True)
            return Prepared([], [ids[len(ids) - size :] if self._keep_end else ids[:size] for ids, size in kept])
        first, shared = pieces[0], 0
        while shared < min(len(first), len(self.prompt_ids)) and first[shared] == self.prompt_ids[shared]:
            shared += 1
        return Prepared(first[:shared], [first[shared:], *pieces[1:]])


def cut_to(length: int) -> str:
    return f"cut to the window of {length} tokens"
