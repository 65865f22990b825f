"""diffusers."""

from mldevices.adaptors.walk.kinds import Inert

KINDS = {"SchedulerMixin": Inert("a scheduler, whose tables stay on the host in full precision")}
# Its `to` only adds warnings and refusals.
PLAIN_TO = ("ModelMixin",)
