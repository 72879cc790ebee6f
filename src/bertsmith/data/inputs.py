"""Moved."""

from collections.abc import Iterable
from typing import Any

from bertsmith.data.texts import InputFile as InputFile
from bertsmith.data.texts import open_inputs as open_inputs
from bertsmith.data.texts import read_frame_inputs as read_frame_inputs
from bertsmith.data.texts import read_inputs as read_inputs
from bertsmith.inputs import inputs_in_memory as inputs_in_memory
from bertsmith.inputs import is_path_or_frame as is_path_or_frame


def given_in_python(inputs: Any, schema: Any) -> Iterable[Any]:
    return open_inputs(inputs, schema) if is_path_or_frame(inputs) else inputs_in_memory(inputs)
