"""transformers."""

from mldevices.adaptors.walk.containers import structure_for

# Its `to` only refuses to cast quantized weights, which a move never casts.
PLAIN_TO = ("PreTrainedModel",)
# A cache can be iterated, but is no loader.
KINDS = {"Cache": lambda cls: structure_for(cls, object, declared=True)}
