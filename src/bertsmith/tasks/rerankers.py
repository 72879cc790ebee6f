"""Earlier names, until their callers have moved."""

from bertsmith.tasks.task import is_reranker, logit_weights

__all__ = ["is_reranker", "logit_weights"]
