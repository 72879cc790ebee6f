"""Embedding texts with llama.cpp, through its own local server. `llama-server` must be on the PATH."""

import http.client
import json
import socket
import subprocess
from multiprocessing.util import Finalize
from pathlib import Path
from time import sleep

import numpy as np
import torch

from baselines.engines import Embedder, Padded

LONGEST, SLOTS = 512, 16


def write_gguf(model: str, path: Path, kind: str) -> None:
    """With the blocks' weights in `kind`: BF16, F16 or Q8_0."""
    import gguf
    from transformers import AutoModel, AutoTokenizer

    network = AutoModel.from_pretrained(model, add_pooling_layer=False)
    config = network.config
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.type_vocab_size)
    # It is given token ids, as the other engines are, so its own tokenizer never runs.
    writer.add_tokenizer_model("bert")
    writer.add_token_list(AutoTokenizer.from_pretrained(model).convert_ids_to_tokens(range(config.vocab_size)))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    for name, parameter in network.named_parameters():
        is_block_weight = parameter.ndim == 2 and name.startswith("encoder.")
        stored_as = gguf.GGMLQuantizationType[kind if is_block_weight else "F32"]
        values = gguf.quants.quantize(parameter.detach().numpy(), stored_as)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), values, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _start_server(path: Path) -> int:
    """Returns its port, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--embeddings --pooling mean --host 127.0.0.1 --port {port} --threads {torch.get_num_threads()}"
    options += f" --parallel {SLOTS} --ctx-size {SLOTS * LONGEST} -b {LONGEST} -ub {LONGEST} --cache-ram 0"
    server = subprocess.Popen(["llama-server", "--model", path, "--log-disable", *options.split()])
    Finalize(None, server.kill, exitpriority=0)
    while server.poll() is None:
        sleep(0.2)
        try:
            _post(port, [[101, 102]])
        except (OSError, RuntimeError):
            continue
        return port
    raise RuntimeError("llama-server did not start.")


def _post(port: int, rows: list[list[int]]) -> np.ndarray:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/embeddings", json.dumps({"content": rows}))
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(response.read())
    answers = sorted(json.load(response), key=lambda answer: answer["index"])
    return np.array([answer["embedding"] for answer in answers], dtype=np.float32)


def with_llama_cpp(kind: str, model: str, folder: Path) -> Embedder:
    path = folder / f"{kind}.gguf"
    if not path.exists():
        write_gguf(model, path, kind)
    port = _start_server(path)

    def run(batch: Padded) -> np.ndarray:
        """[B, 1, H], already pooled."""
        pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        return _post(port, [ids[mask == 1].tolist() for ids, mask in pairs])

    return Embedder(model, lambda batches: list(map(run, batches)))
