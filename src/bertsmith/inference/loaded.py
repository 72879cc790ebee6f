"""Loading a model for inference: a copy with optimized weights, and a predictor for each of its tasks."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from bertsmith.checkpoint.folder import MASKED_WORD, TrainedBert, read_model
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.checkpoint.sbert import refuse_setfit
from bertsmith.checkpoint.weights import weight_files
from bertsmith.errors import InputError, check_choice
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import Stamp
from bertsmith.inference.engine import SMALLER_MODEL, Chooser, Engine
from bertsmith.kernels.fused_ops import LayerNorm
from bertsmith.kernels.packed_linear import PackedLinear, PlainLinear, int8_linear, packed_linear
from bertsmith.nn.batch import pack
from bertsmith.nn.bert import Bert
from bertsmith.nn.memory import describe_shape
from bertsmith.notes import option
from bertsmith.results import Info
from bertsmith.runtime import native
from bertsmith.runtime.hardware import Hardware
from bertsmith.task_table import PRETRAINING_TASK, TASKS, LabelKind, gives_embeddings, label_kind
from bertsmith.tasks.embed import Embed
from bertsmith.tasks.predictor import PLAIN, Predictor, TextOptions, mask_pattern
from bertsmith.tasks.rerankers import refuse_reranker

if TYPE_CHECKING:
    from bertsmith.tasks.task import Task

# The tasks that need no fine-tuned head. As in the task table, they are imported only when needed.
_PRETRAINED_TASKS = {
    "fill": "bertsmith.tasks.pretrained:Fill",
    "next": "bertsmith.tasks.pretrained:NextSentence",
    "likelihood": "bertsmith.tasks.pretrained:Likelihood",
}
# The texts that int8 is calibrated on, and that an export is checked on. They are the same for every user.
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


class LoadedModel:
    """A model in memory. The public `Model` holds one, and the features take one."""

    def __init__(self, files: ModelFiles, hardware: Hardware) -> None:
        self.files = files
        self.hardware = hardware.for_inference()
        with self.hardware.within_memory(SMALLER_MODEL), torch.inference_mode(False):
            self.stored, self.record = read_model(files)
            self.bert = optimize_for_inference(self.stored, self.hardware)
        self.stamps = tuple(map(Stamp.of, weight_files(files)))
        self.head = self.bert.own_head
        self.tokenizer = self.bert.tokenizer
        self.engine = Engine(self.bert, self.hardware)
        self._predictors: dict[str, Predictor] = {}  # by task, each made when it is first needed

    def unchanged_files(self) -> ModelFiles:
        """Returns the model's files, or raises if its weights there are no longer those that were loaded."""
        if any(Stamp.of(stamp.path) != stamp for stamp in self.stamps):
            raise InputError(
                f"{self.bert.name} has changed or moved since it was loaded, and this needs its files. "
                "Load it again."
            )
        return self.files

    def info(self) -> Info:
        info = describe_shape(self.bert.network.config)
        settings = self.head.settings if self.head else None
        heads = [f"{head}_head" for head in sorted(self.bert.heads)]
        info |= {
            "task": settings.task if settings else PRETRAINING_TASK if MASKED_WORD in self.bert.heads else None,
            "labels": list(settings.labels) if settings else [],
            "max_length": settings.length if settings else self.bert.positions,
            "head_parameters": {head: info["head_parameters"][head] for head in heads},
            "finished": self.record.finished if self.record else True,
            "kernels": self.hardware.kernels,
        }
        return cast(Info, info)

    def task(self, options: TextOptions = PLAIN) -> "Task":
        """Returns the task of the model's own head."""
        assert self.head is not None
        return cast("Task", self._predictor(self.head.settings.task, options))

    def embedder(self, options: TextOptions, normalize: bool = True) -> Embed:
        refuse_reranker(self.bert)
        return Embed(self.bert, options, normalize)

    def chooser(self, task: str | None, options: TextOptions = PLAIN) -> Chooser:
        """Returns a function from an input's texts to their predictor. By default the task is the model's own."""
        if task is not None:
            check_choice(option("task"), task, [*_PRETRAINED_TASKS, *TASKS])
        elif self.head:
            task = self.head.settings.task
        predictor = cache(partial(self._predictor, options=options))
        if options != PLAIN:
            predictor(task or "fill")  # so that options are refused before any input is read

        @cache
        def zero_shot() -> Predictor:
            from bertsmith.tasks import zero_shot

            if gives_embeddings(task):
                refuse_setfit(self.files)
                refuse_reranker(self.bert)
                return zero_shot.NearestChoice(self.bert, options)
            if task == "classify" and zero_shot.entailment_output(self.bert) is not None:
                return zero_shot.EntailedChoice(self.bert, options)
            raise InputError(
                f"Choices are for the task choice, a sentence encoder, or an NLI model with the label entailment, "
                f"and this is {task or 'fill'}. For zero-shot labels, take a model such as "
                "sentence-transformers/all-MiniLM-L6-v2 or cross-encoder/nli-MiniLM2-L6-H768."
            )

        def choose(texts: Sequence[str]) -> Predictor:
            if len(texts) > 2 and label_kind(task) is not LabelKind.CHOICE:
                return zero_shot()
            if options.template is not None:
                raise InputError(f"{option('template')} is for choices, with a sentence encoder or an NLI model.")
            if task is None:
                has_mask = any(map(mask_pattern(self.tokenizer).search, texts))
                return predictor("next" if len(texts) == 2 and not has_mask else "fill")
            if len(texts) == 1 and gives_embeddings(task):
                refuse_setfit(self.files)
            return predictor(task)

        return choose

    def _predictor(self, task: str, options: TextOptions) -> Predictor:
        if task not in self._predictors:
            self._predictors[task] = self._new_predictor(task)
        predictor = self._predictors[task]
        if task in TASKS and options != PLAIN:
            plain = cast("Task", predictor)
            return type(plain)(self.bert, plain.head, options)
        options.refuse(task)
        return predictor

    def _new_predictor(self, task: str) -> Predictor:
        from bertsmith.tasks.task import task_class, task_of  # embedding does without it

        bert = self.bert
        if task in _PRETRAINED_TASKS:
            return resolve_name(_PRETRAINED_TASKS[task])(bert)
        if bert.head and bert.head.settings.task == task:
            return task_of(bert)
        if gives_embeddings(task):
            refuse_reranker(bert)
            return task_class(task)(bert, Head.new(bert.network.bert, HeadSettings(task, bert.positions)))
        raise InputError(f"{bert.name} has no trained head for the task {task}. `bertsmith finetune` trains one.")


@torch.no_grad()
def optimize_for_inference(model: TrainedBert, hardware: Hardware) -> TrainedBert:
    """Returns an untrainable copy whose blocks have packed or quantized layers. The rest stays in fp32."""
    fast = copy_sharing_weights(model, hardware.device)
    bert = fast.network.bert
    if hardware.device.type != "cpu":
        for layer in _linear_layers(bert.blocks).values():
            layer.to(hardware.dtype)
        return fast

    dtype = hardware.for_inference().matmul_dtype
    kernels = native.for_type(dtype)
    samples = sample_inputs(fast) if dtype == torch.int8 else {}

    def packed(layers: Sequence[nn.Linear], after_activation: bool) -> nn.Module:
        if kernels is None:
            return PlainLinear(layers, hardware.dtype)
        if dtype == torch.int8:
            return int8_linear(kernels, layers, samples[layers[0]], after_activation)
        return packed_linear(kernels, layers, dtype)

    replace_linear_layers(bert, packed)
    if not bert.architecture.norm_first:
        for block in bert.block_list:
            block.attention_norm = _fuse_norm(block.attention_output, block.attention_norm)
            block.output_norm = _fuse_norm(block.contract, block.output_norm)
    bert.planner.for_cpu_inference = True
    # `nn.Module` finds a submodule only after Python's own look-up has failed, which a short text would notice.
    for module in bert.modules():
        vars(module).update(module.named_children())
    return fast


def replace_linear_layers(bert: Bert, make: Callable[[Sequence[nn.Linear], bool], nn.Module]) -> None:
    """`make` takes the layers that read one input, and whether that input is straight from an activation."""
    for block in bert.block_list:
        # A pruned block may have layers with no weights, which never multiply.
        layers = {name: layer for name, layer in _linear_layers(block).items() if layer.weight.numel()}
        if block.shape.heads:
            block.joined_qkv = make([layers.pop("query"), layers.pop("key"), layers.pop("value")], False)
        for name, layer in layers.items():
            setattr(block, name, make([layer], name == "contract" and not block.gate))


def _fuse_norm(layer: nn.Module, norm: nn.Module) -> nn.Module:
    """Fuses a norm into the layer before it, if the layer can take it. Returns what runs in the norm's place."""
    if not (isinstance(layer, PackedLinear) and isinstance(norm, LayerNorm)):
        return norm
    layer.absorb(norm)
    return _FusedNorm()


class _FusedNorm(nn.Identity):
    __call__ = nn.Identity.forward  # as in `PackedLinear`, it skips the hooks


def copy_sharing_weights(model: TrainedBert, device: torch.device) -> TrainedBert:
    """Returns new modules around the same memory, unless the weights must move to another device."""
    networks = nn.ModuleList([model.network, model.head.network] if model.head else [model.network])
    shared = {id(weight): nn.Parameter(weight.to(device), requires_grad=False) for weight in networks.parameters()}
    network, head = deepcopy((model.network, model.head), shared)
    network.eval()
    if head:
        head.network.eval()
    return replace(model, network=network, head=head)


def _linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}


def sample_inputs(model: TrainedBert) -> dict[nn.Module, Tensor]:
    """Returns each linear layer's input when the model runs on the sample texts."""
    bert = model.network.bert
    rows = [model.tokenizer.tokenize(text, pair) for text, pair in SAMPLES]
    has_segments = bert.config.type_vocab_size > 1
    first_lengths = [row["segments"].count(0) if has_segments else model.positions for row in rows]
    batch = pack([row["ids"][: model.positions] for row in rows], first_lengths)
    inputs: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[layer] = arguments[0][: len(batch.ids)]

    hooks = [layer.register_forward_pre_hook(record) for layer in _linear_layers(bert.blocks).values()]
    bert.encode(batch)
    for hook in hooks:
        hook.remove()
    return inputs
