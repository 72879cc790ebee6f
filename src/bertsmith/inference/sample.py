"""Text that int8 takes its measures on, and that an export is checked on. It is the same for every user."""

from bertsmith.nn.batch import PackedBatch, pack
from bertsmith.text.tokenizer import Tokenizer

SAMPLES: list[tuple[str, str | None]] = [
    ("Hello.", None),
    ("I wouldn't watch it again: the plot is slow, and the jokes are awful!", None),
    ("服务很周到，房间也干净，就是离地铁站有点远。", None),
    (
        "When did Marie Curie move to Paris?",
        "She left Warsaw in 1891 to study physics at the Sorbonne (then the University of Paris), where she later "
        "became the first woman to teach. Her work on radium won two Nobel Prizes.",
    ),
    ("长江有多长？", "长江全长约6300公里，流入东海。"),
    ("The drug lowered blood pressure by 12% in older patients, but had no effect on their sleep.", None),
]


def sample_batch(tokenizer: Tokenizer, length: int, pairs: bool) -> PackedBatch:
    """Without `pairs`, both texts of a pair are in the first segment."""
    rows = [tokenizer.tokenize(text, pair) for text, pair in SAMPLES]
    firsts = [row["segments"].count(0) if pairs else length for row in rows]
    return pack([row["ids"][:length] for row in rows], firsts)
