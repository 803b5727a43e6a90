"""Scoring decoders on recordings."""

METHODS = (
    "recorded",
    "zero_shot",
    "spikes_only",
    "affine",
    "feedback",
    "ridge_probe",
    "head_tuning",
    "layernorm_tuning",
    "wiener",
    "bits_per_spike",
    "curve",
)
