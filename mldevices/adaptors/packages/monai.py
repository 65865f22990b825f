"""MONAI, whose transforms read an image's affine and history on the host."""

from mldevices.adaptors.walk.fields import Fields

FIELDS = {
    "MetaTensor": Fields(keep_on_host=("_meta", "_applied_operations", "_pending_operations"))
}
