"""Copies that run beside the host's work: their streams, staging and waits."""
