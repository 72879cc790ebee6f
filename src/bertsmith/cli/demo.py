"""The corpus of `demo`: Python's language reference, which comes with Python."""

from pydoc_data.topics import topics

QUESTIONS = (
    "If the key is not found, an exception is [MASK].",
    "The function is [MASK] with two arguments.",
    "Return a [MASK] of the string with leading characters removed.",
    "Keyword [MASK] are passed to the method.",
)


def demo_documents() -> list[str]:
    # Topics repeat each other, and a repeat in the held-out part would flatter the model.
    seen: set[str] = set()
    documents = []
    for topic in topics.values():
        paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in topic.split("\n\n"))
        prose = [text for text in paragraphs if text not in seen and sum(map(str.isalpha, text)) > 0.7 * len(text)]
        seen.update(prose)
        if prose:
            documents.append("\n".join(prose))
    return documents
