"""Text to tokens: vocabulary, tokenizer, sentences and windows."""
