"""Starting the token embeddings from the corpus's counts, and letting them reach the masked-word head."""

import torch
from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.start.dimensions import EMBEDDING_STD, Dimensions

# These are divided by √H.
_HEAD_NORM_GAIN = 22.6
_BLOCK_WEIGHT_STD = 0.7
# A deeper or wider model's blocks start quieter, so that together they add as much noise as this one's.
_TUNED_LAYERS, _TUNED_INTERMEDIATE_SIZE = 4, 1024


@torch.no_grad()
def start_with_word_vectors(network: PretrainingBert, dimensions: Dimensions, vectors: Tensor) -> None:
    """Puts `vectors` [V, W] in the word dimensions of the token embeddings, and passes them on to the head."""
    bert, head, config = network.bert, network.masked_word, network.config
    hidden = config.hidden_size
    bert.embeddings.tokens.zero_()
    bert.embeddings.tokens[:, dimensions.word] = EMBEDDING_STD * vectors

    # The head's linear layer starts as the identity on the word dimensions, and drops the others.
    head.dense.weight.zero_()
    head.dense.weight[dimensions.word, dimensions.word] = torch.eye(dimensions.word_width)
    head.get_parameter("norm.weight").fill_(_HEAD_NORM_GAIN * hidden**-0.5)

    # At BERT's standard deviation of 0.02, a narrow block's output is next to nothing beside its input.
    gain = _BLOCK_WEIGHT_STD * hidden**-0.5 / config.initializer_range
    depth_scale = min(1, _TUNED_LAYERS / config.num_hidden_layers) ** 0.5
    width_scale = min(1, _TUNED_INTERMEDIATE_SIZE / config.intermediate_size) ** 0.5
    for block in bert.blocks:
        value = block.get_parameter("value.weight").mul_(gain)
        output = block.get_parameter("attention_output.weight").mul_(gain * depth_scale)
        block.get_parameter("expand.weight").mul_(gain)
        contract = block.get_parameter("contract.weight").mul_(depth_scale * width_scale)
        # Attention's values neither read nor write the position, and no random weight writes a mark.
        value[:, dimensions.position] = 0
        output[dimensions.position] = 0
        output[dimensions.marks] = 0
        contract[dimensions.marks] = 0


@torch.no_grad()
def start_at_token_frequency(network: PretrainingBert, counts: Ints) -> None:
    """Sets the masked-word head's bias to the log unigram distribution (Meister et al., 2023)."""
    log_counts = (torch.from_numpy(counts) + 1).log()
    # A constant does not change the softmax. This one puts a typical token near zero, where bf16 is most exact.
    typical = (log_counts.softmax(0) * log_counts).sum()
    network.masked_word.bias[: len(counts)] = log_counts - typical
