"""The rig's streams. Each field is an option of the command, so this loads neither numpy nor redis."""

from dataclasses import dataclass

from cortexserve.errors import InputError


@dataclass(frozen=True)
class Format:
    input_bin_ms: float
    input_stream: str = "binned_spikes"
    input_field: str = "samples"
    input_dtype: str = "int8"
    output_stream: str = "decoded_emg"
    output_field: str = "samples"
    output_dtype: str = "float32"
    index_field: str = "i"
    time_field: str = "ts"
    sync_field: str = "sync"
    feedback_stream: str | None = None
    feedback_field: str = "samples"
    feedback_dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.input_stream == self.output_stream:
            raise InputError("The output stream must differ from the input stream.")
        if self.feedback_stream in (self.input_stream, self.output_stream):
            raise InputError("The feedback stream must differ from the input and output streams.")
        if _kind(self.feedback_dtype) not in ("i", "u", "f"):
            raise InputError("The feedback dtype must be a number like float32.")
        if len({self.output_field, self.index_field, self.time_field, self.sync_field, "i_in"}) < 5:
            raise InputError("The output, index, time and sync fields need different names, other than i_in.")
        if _kind(self.input_dtype) not in ("i", "u", "f") or _kind(self.output_dtype) != "f":
            raise InputError("The input dtype must be a number like int8, and the output's one like float32.")


def _kind(dtype: str) -> str | None:
    import numpy as np

    try:
        return np.dtype(dtype).kind
    except (TypeError, ValueError, SyntaxError):
        return None
