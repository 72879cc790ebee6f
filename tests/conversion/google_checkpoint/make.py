"""Wrote the checkpoint in this folder. It needs `tensorflow-cpu`, which the tests do not.

The variables have the names and shapes of Google's `modeling.py` and `run_pretraining.py`, and random values.
`expected.json` has the logits that TensorFlow computes from them, by the formulas of the paper.
"""

import json
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

HERE = Path(__file__).parent
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "owl", "hunt", "##s", "mice", "猫", "."]
HIDDEN, HEADS, INNER, LAYERS, POSITIONS = 8, 2, 12, 2, 16
IDS, SEGMENTS = [2, 5, 4, 7, 8, 3, 10, 9, 11, 3], [0] * 6 + [1] * 4  # "The [MASK] hunts", "猫 mice."
random = np.random.default_rng(0)


def variable(name, *shape):
    return tf.get_variable(name, initializer=random.normal(0, 0.7, shape).astype("float32"))


def dense(name, x, width):
    return x @ variable(f"{name}/kernel", x.shape[-1], width) + variable(f"{name}/bias", width)


def norm(name, x):
    mean, variance = tf.nn.moments(x, [1], keepdims=True)
    beta, gamma = variable(f"{name}/LayerNorm/beta", HIDDEN), variable(f"{name}/LayerNorm/gamma", HIDDEN)
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-12)


def gelu(x):
    return x * (1 + tf.erf(x / 2**0.5)) / 2


def block(name, x):
    query, key, value = (
        tf.transpose(
            tf.reshape(dense(f"{name}/attention/self/{part}", x, HIDDEN), [len(IDS), HEADS, -1]), [1, 0, 2]
        )
        for part in ("query", "key", "value")
    )
    weights = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / (HIDDEN / HEADS) ** 0.5)
    attended = tf.reshape(tf.transpose(weights @ value, [1, 0, 2]), [len(IDS), HIDDEN])
    x = norm(f"{name}/attention/output", x + dense(f"{name}/attention/output/dense", attended, HIDDEN))
    inner = gelu(dense(f"{name}/intermediate/dense", x, INNER))
    return norm(f"{name}/output", x + dense(f"{name}/output/dense", inner, HIDDEN))


def logits():
    words = variable("bert/embeddings/word_embeddings", len(TOKENS), HIDDEN)
    x = tf.gather(words, IDS) + tf.gather(variable("bert/embeddings/token_type_embeddings", 2, HIDDEN), SEGMENTS)
    x = norm("bert/embeddings", x + variable("bert/embeddings/position_embeddings", POSITIONS, HIDDEN)[: len(IDS)])
    for layer in range(LAYERS):
        x = block(f"bert/encoder/layer_{layer}", x)
    pooled = tf.tanh(dense("bert/pooler/dense", x[:1], HIDDEN))
    x = norm("cls/predictions/transform", gelu(dense("cls/predictions/transform/dense", x, HIDDEN)))
    next_weights = variable("cls/seq_relationship/output_weights", 2, HIDDEN)
    return {
        "words": tf.matmul(x, words, transpose_b=True) + variable("cls/predictions/output_bias", len(TOKENS)),
        "next": tf.matmul(pooled, next_weights, transpose_b=True) + variable("cls/seq_relationship/output_bias", 2),
    }


if __name__ == "__main__":
    tf.disable_eager_execution()
    outputs = logits()
    encoder = [found for found in tf.global_variables() if found.name.startswith("bert/")]
    # Two devices make two shards.
    with tf.device("/cpu:1"):
        head = [variable("output_weights", 3, HIDDEN), variable("output_bias", 3)]
    for slot in ("adam_m", "adam_v"):
        variable(f"bert/pooler/dense/kernel/{slot}", HIDDEN, HIDDEN)
    tf.train.get_or_create_global_step()
    pretrained = [found for found in tf.global_variables() if not found.name.startswith("output_")]

    with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
        session.run(tf.global_variables_initializer())
        options = {"write_meta_graph": False, "write_state": False}
        tf.train.Saver(pretrained).save(session, str(HERE / "bert_model.ckpt"), **options)
        tf.train.Saver(encoder + head, sharded=True).save(session, str(HERE / "tuned/model.ckpt"), 343, **options)
        expected = {name: values.astype(float).round(6).tolist() for name, values in session.run(outputs).items()}

    config = {
        "hidden_act": "gelu",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "max_position_embeddings": POSITIONS,
        "num_attention_heads": HEADS,
        "num_hidden_layers": LAYERS,
        "type_vocab_size": 2,
        "vocab_size": len(TOKENS),
    }
    expected |= {"ids": IDS, "segments": SEGMENTS, "tensorflow": tf.__version__}
    (HERE / "bert_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (HERE / "vocab.txt").write_text("\n".join(TOKENS) + "\n", encoding="utf-8")
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")
