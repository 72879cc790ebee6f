"""What may be done to a text before it is embedded or scored: a prompt in front, and a cut at the end."""

from dataclasses import dataclass, replace

from bertsmith.checkpoint.sbert import Prompts
from bertsmith.errors import InputError
from bertsmith.options import PromptOptions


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
