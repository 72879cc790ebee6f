"""Moved."""

from bertsmith.data.files import fingerprint as fingerprint
from bertsmith.data.files import given_files as given_files
