"""`serve`: a model over HTTP, with the routes of Text Embeddings Inference (TEI) and OpenAI. Start at `app.py`."""
