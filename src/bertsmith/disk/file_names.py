"""The names of the files in a model's folder."""

# Marks a folder that we wrote: a model or a vocabulary.
RECORD_FILE = "bertsmith.json"

WEIGHTS_FILE = "model.safetensors"
# In order of preference. A model in shards has an index in place of the file.
WEIGHT_FILES = (WEIGHTS_FILE, "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"
# These also match shards, and the checkpoints of an unfinished run.
WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")

# Either is enough to read a tokenizer from.
VOCABULARY_FILES = ("vocab.txt", "tokenizer.json")
TOKENIZER_SETTINGS_FILES = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
TOKENIZER_FILES = (*VOCABULARY_FILES, "vocab.json", "merges.txt", *TOKENIZER_SETTINGS_FILES)

# What a model's folder may hold to describe its weights and its tokenizer, as patterns.
SETTINGS_FILES = (
    RECORD_FILE,
    "*config.json",
    f"*{INDEX_SUFFIX}",
    "config_sentence_transformers.json",
    "modules.json",
    *TOKENIZER_FILES,
)
