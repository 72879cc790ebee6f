"""What the library sentence-transformers (SBERT) keeps in a model's folder, beside the encoder."""
