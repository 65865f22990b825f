"""Optax. In 16 bits, Adam's 0.999 would be 1."""

from mldevices.adaptors.walk.fields import Fields

FIELDS = dict.fromkeys(
    ("InjectHyperparamsState", "InjectStatefulHyperparamsState"),
    Fields(keep_dtype=("hyperparams", "hyperparams_states")),
)
