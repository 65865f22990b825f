"""accelerate's hooks, which send each input to a device of their own choosing."""

from mldevices.adaptors.walk.kinds import Inert

_HOOK = Inert(
    "a hook that places its module",
    pins="was placed by accelerate, whose hooks would send its inputs to the old device. Dispatch "
    "it again, or first call accelerate.hooks.remove_hook_from_submodules on it.",
)
KINDS = {"AlignDevicesHook": _HOOK, "SequentialHook": _HOOK, "ModelHook": Inert(_HOOK.reason)}
