"""Lightning, whose `to` only keeps two records."""

from mldevices.adaptors.walk.fields import Fields

FIELDS = {"_DeviceDtypeModuleMixin": Fields(follow=("_device", "_dtype"))}
PLAIN_TO = tuple(FIELDS)
