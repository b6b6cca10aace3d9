"""What the C functions return."""

from __future__ import annotations

# Programs are compiled against these, so a code keeps its number, which is its position.
MESSAGES = {
    "OK": "success",
    "ERROR_ARGUMENT": "a pointer is null, or an output overlaps another tensor",
    "ERROR_CPU": "this CPU lacks instructions that the model was exported for",
    "ERROR_MEMORY": "there is not enough memory",
    "ERROR_FILE": "the file of weights cannot be opened or read",
    "ERROR_FORMAT": "that is not a file of weights",
    "ERROR_VERSION": "the weights are in another version of the format",
    "ERROR_MISMATCH": "the weights are those of another model",
    "ERROR_DAMAGED": "the weights are truncated or damaged",
    "ERROR_RANGE": "an index or another checked value is out of range",
}
NUMBERS = {name: number for number, name in enumerate(MESSAGES)}
