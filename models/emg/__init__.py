"""Decoders from spikes to EMG, and their calibration."""
