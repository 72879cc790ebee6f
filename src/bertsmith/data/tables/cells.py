"""Moved."""

from bertsmith.data.cells import as_text as as_text
from bertsmith.data.headers import POSITIVE_HEADERS as POSITIVE_HEADERS
from bertsmith.data.headers import distinct_names as distinct_names
from bertsmith.data.headers import header_key as header_key
from bertsmith.data.headers import unused_name as unused_name

names_positives = POSITIVE_HEADERS.__contains__
