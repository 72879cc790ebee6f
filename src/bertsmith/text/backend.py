"""Moved."""

from bertsmith.text.vocabulary import standard_backend as standard_backend
from bertsmith.text.vocabulary import without_surrogates as without_surrogates
