"""A run's settings, each with why it was chosen. `recipes.py` and `tuning.py` do the choosing."""

from typing import Any

from bertsmith.nn.parameters import describe_shape
from bertsmith.notes import counted
from bertsmith.report.run_page import Setting
from bertsmith.runs.recipes import RECIPES, Settings, flag
from bertsmith.runs.tuning import Tuning
from bertsmith.store.folder import TrainedBert
from bertsmith.store.record import Record
from bertsmith.tasks.objectives.finetuning import Finetuning

_BUDGETS = ("time", "tokens", "steps", "epochs")


def shape_in_words(model: TrainedBert) -> str:
    shape = describe_shape(model.network.config)
    return (
        f"{counted(shape['layers'], 'layer')}, width {shape['hidden']}, {counted(shape['heads'], 'head')} "
        f"and {shape['parameters']:,} parameters"
    )


def _why(options: dict[str, Any], names: tuple[str, ...], otherwise: str) -> str:
    given = [flag(name) for name in names if options.get(name)]
    return f"Set by {', '.join(given)}." if given else otherwise


def of_pretraining(asked: Record, settings: Settings, model: TrainedBert) -> list[Setting]:
    options, adapting, tokenizer = asked.options, bool(asked.hashes["model"]), model.tokenizer
    recipe, brought = RECIPES[options["recipe"]], "That of the --model."
    of_recipe = f"That of --recipe {options['recipe']}"
    vocabulary = _why(options, ("vocab_size",), "Learned from the corpus, at a size that its length can support.")
    shape = "The largest preset that this budget and corpus can train well, and that fits in memory."
    pairs = ["", " and next sentence", " and sentence order"][settings.next_sentence + settings.sentence_order]
    lacks_pairs = not settings.next_sentence and options["objective"] != "mlm"
    rate = f"{of_recipe}{': a wider or deeper model takes smaller steps' * recipe.follows_workload}."
    follows_length = recipe.follows_workload and not options["steps"]
    rows = [
        (
            "Shape",
            shape_in_words(model),
            brought if adapting else _why(options, ("preset", "layers", "hidden", "heads"), shape),
        ),
        (
            "Vocabulary",
            f"{counted(len(tokenizer), 'token')}, {'uncased' if tokenizer.vocabulary.lowercase else 'cased'}",
            _why(options, ("add_words",), brought) if adapting else _why(asked.hashes, ("vocab",), vocabulary),
        ),
        (
            "Budget",
            str(settings.budget),
            _why(options, _BUDGETS, "The default. A small corpus is learned by heart before the time is up."),
        ),
        (
            "Objective",
            "masked words" + pairs * settings.next_sentence,
            "No document has two sentences to pair."
            if lacks_pairs
            else "The paper's two objectives."
            if options["objective"] == "mlm+nsp"
            else "Set by --objective.",
        ),
        (
            "Masking",
            f"{settings.mask_rate:.0%} of tokens{', in whole words' * settings.whole_words}",
            f"The rate of --recipe {options['recipe']}. The figures above are at 15%."
            + " Whole words are set by --masking or --dictionary." * settings.whole_words,
        ),
        ("Dropout", "yes" if settings.dropout else "none", f"{of_recipe}."),
        (
            "Length",
            counted(settings.max_length, "token"),
            _why(options, ("max_length",), "As in most of the paper's steps. A longer example costs more a token."),
        ),
        (
            "Tokens a step",
            f"{settings.batch_tokens:,}",
            _why(
                options,
                ("batch_tokens",),
                "From a floor, it grows with the square root of the run's tokens."
                if follows_length
                else "The default for this width.",
            ),
        ),
        (
            "Peak learning rate",
            f"{settings.schedule.lr:g}",
            _why(options, ("lr",), rate + " It is lowered, to keep what the --model knows." * adapting),
        ),
        ("Seed", str(settings.seed), _why(options, ("seed",), "The default.")),
    ]
    if not adapting:
        head_start = "Counted from the corpus, which saves the first part of training."
        rows.insert(
            2,
            (
                "Starting weights",
                *(("word vectors", head_start) if recipe.head_start else ("random", f"{of_recipe}.")),
            ),
        )
    return [Setting(*row) for row in rows]


def of_finetuning(asked: Record, tuning: Tuning, objective: Finetuning) -> list[Setting]:
    task, scored = objective.task, objective.report.get("metrics")
    headline = [name.lstrip("-") for name in task.headline if not scored or name.lstrip("-") in scored]
    options, frozen, distilling = asked.options, task.settings.frozen, asked.command == "distill"
    rate = "It follows the model's size: a smaller one takes larger steps."
    rate += " A student's is higher, as its targets are not noisy." * distilling
    length = "The teacher's." if distilling else "As long as the model was trained on, up to 512."
    rows = [
        (
            "Shape",
            shape_in_words(task.model),
            "Fewer layers than the teacher: half, unless --layers says." if distilling else "That of the --model.",
        ),
        (
            "What learns",
            "the head, on a mix of the fixed layers" if frozen else "the whole network",
            _why(options, ("freeze",), "That usually scores higher than a fixed encoder."),
        ),
        (
            "Budget",
            str(tuning.budget),
            _why(options, _BUDGETS, "Enough steps for this model: fewer rows or a smaller one take more epochs."),
        ),
        (
            "Window",
            counted(task.settings.length, "token"),
            _why(options, ("max_length",), f"{length} A longer text is read in several."),
        ),
        (
            "Tokens a step",
            f"{tuning.batch_tokens:,}",
            _why(
                options, ("batch_tokens",), "From 8 to 128 rows of the usual length, more where there is more data."
            ),
        ),
        (
            "Peak learning rate",
            f"{tuning.schedule.lr:g}",
            _why(options, ("lr",), "The default for a head that learns alone." if frozen else rate),
        ),
        (
            "Epoch kept",
            f"the best by {headline[0] if scored else ' or else '.join(headline)}",
            "On the --valid rows."
            if isinstance(asked.hashes["valid"], str) and not distilling
            else "On the validation rows.",
        ),
        ("Seed", str(tuning.seed), _why(options, ("seed",), "The default.")),
    ]
    return [Setting(*row) for row in rows]
