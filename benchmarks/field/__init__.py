"""Our decoders beside others', on the same days, calibration and feedback."""
