"""`serve`: a model over HTTP, with the routes of Text Embeddings Inference (TEI) and OpenAI. Start at `app.py`."""

from bertsmith.errors import require_extra

require_extra("serve", "serve", "fastapi", "uvicorn", "prometheus_client")
