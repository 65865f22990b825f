"""torch's private names. It imports torch.

Where a version lacks one, a question gets its safe answer, and an action gives one clear error.
"""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from mldevices.devices.drivers import find
from mldevices.errors import DeviceError, LeafError

T = TypeVar("T")


def _lacks(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: object) -> NoReturn:
        raise DeviceError(
            f"With torch {torch.__version__}, mldevices can't {feature}. Use torch's own .to for "
            "that, or upgrade mldevices."
        )

    return refuse


# The compiler.

# Its result is true while the compiler watches for new frames, also after a graph break. Without
# it, every move turns the compiler off. It must be C: the compiler would trace a function of ours.
frame_callback = find("torch", "_C._dynamo.eval_frame.get_eval_frame_callback") or object


def may_break_graph() -> bool:
    """Return False under `fullgraph=True`. If that can't be known, the graph breaks."""
    current = find("torch._dynamo.symbolic_convert", "InstructionTranslator.current_tx")
    return not (current and getattr(current(), "one_graph", False))


# CUDA's streams. A CPU build has none of these.

# Gives the handle of a GPU's current stream, much sooner than torch makes an object for it.
_stream_handle = find("torch", "_C._cuda_getCurrentRawStream")
_get_device = find("torch", "_C._cuda_getDevice")
_restore_device = find("torch", "_C._cuda_maybeExchangeDevice")
_set_stream = find("torch", "_C._cuda_setStream")
_knows_streams = bool(_stream_handle and _get_device and _restore_device and _set_stream)
current_stream_handle = _stream_handle if _knows_streams else _lacks("hold memory for a stream")
empty_pinned_cache = find("torch", "_C._host_emptyCache") or (lambda: None)


def call_on_stream(stream: torch.Stream, current: torch.Stream, work: Callable[[], T]) -> T:
    """Return `work()`, with `stream` in place of `current` meanwhile.

    Unlike `torch.cuda.stream`, this touches no other GPU, and Ctrl-C can't stop it putting things
    back.
    """
    before, gpu, kind = _get_device(), stream.device_index, stream.device_type
    try:
        _set_stream(stream.stream_id, gpu, kind)
        return work()
    finally:
        try:
            _set_stream(current.stream_id, gpu, kind)
        finally:
            _restore_device(before)


# Tracers. If it can't be known whether one is watching, a copy to or from a GPU is a plain `to`.

_functorch_is_active = find("torch", "_C._are_functorch_transforms_active")
_count_dispatch_modes = find("torch", "_C._len_torch_dispatch_stack")
_is_jit_tracing = find("torch", "_C._is_tracing")
_has_dual_level = find("torch", "autograd.forward_ad._current_level") is not None
_is_unknown = not all(
    (_functorch_is_active, _count_dispatch_modes, _is_jit_tracing, _has_dual_level, _knows_streams)
)


def is_recorded() -> bool:
    """Return whether torch's calls may be going into a graph, which would lack our waits."""
    return _is_unknown or _count_dispatch_modes() > 0 or _is_jit_tracing()


def is_traced() -> bool:
    """Return whether something may be watching torch's calls, and so must see a plain `to`."""
    return is_recorded() or _functorch_is_active() or torch.autograd.forward_ad._current_level >= 0


# Tensors.

KNOWS_VIEWS = find("torch", "Tensor._base") is not None
_counts_writes = find("torch", "Tensor._version") is not None
_knows_zeros = find("torch", "Tensor._is_zerotensor") is not None
READS_UNCOALESCED = bool(find("torch", "Tensor._values") and find("torch", "Tensor._indices"))
_swap_contents = find("torch", "_C._swap_tensor_impl") or _lacks(
    "give a parameter another sort of memory, or make its views anew"
)
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_knows_hooks = bool(
    find("torch", "Tensor._backward_hooks") and find("torch", "Tensor._post_accumulate_grad_hooks")
)


def base_of(x: Tensor) -> Any:
    """Return the tensor that `x` is a view of. With None, it moves on its own, as with `to`."""
    return x._base if KNOWS_VIEWS else None


def count_writes(x: Tensor) -> int | None:
    """Return how often `x` was changed in place. With None, it counts as never trained."""
    is_lazy = type(x) is not torch.nn.Parameter and torch.nn.parameter.is_lazy(x)
    return x._version if _counts_writes and not (is_lazy or x.is_inference()) else None


def is_zero_tensor(x: Tensor) -> bool:
    """Return whether `x` is all zeros and needs no memory. With False, it is refused as freed."""
    return _knows_zeros and bool(x._is_zerotensor())


def may_have_hooks(x: Tensor) -> bool:
    return not _knows_hooks or bool(x._backward_hooks)


def coo_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a COO tensor's values and indices, with any duplicate entries as they are."""
    if not READS_UNCOALESCED:
        _lacks("read a sparse COO tensor")()
    return x._values(), x._indices()


def swap(x: Tensor, fresh: Tensor) -> None:
    """Give `x` the contents of `fresh`, and keep its identity, class, attributes and hooks.

    `torch.utils.swap_tensors` would refuse a tensor that has a weak reference or a live graph.
    """
    hooks = {name: getattr(x, name) for name in _HOOKS} if _knows_hooks else {}
    _swap_contents(x, fresh)
    for name, registered in hooks.items():
        if registered is not None:
            setattr(x, name, registered)  # Assigning them registers them with the new contents.


# Modules.


def _dict_filled_by(register: Callable[[Any, str, None], None]) -> str:
    probe = torch.nn.Module()
    register(probe, "probe", None)
    return str(next(name for name, held in vars(probe).items() if held == {"probe": None}))


# The attributes in which a module keeps what is registered, whatever this version calls them.
PARAMETERS = _dict_filled_by(torch.nn.Module.register_parameter)
BUFFERS = _dict_filled_by(torch.nn.Module.register_buffer)
MODULES = _dict_filled_by(torch.nn.Module.register_module)
# What `Module.compile` sets. Under another name it is walked like a user's attribute.
COMPILED_CALL = "_compiled_call_impl"
# The method that `Module.to` calls, and that users override. Without it, modules that have their
# own `to` are refused.
APPLY = "_apply"
HAS_APPLY = find("torch", "nn.Module._apply") is not None

_list_script_module = find("torch", "_C._jit_debug_module_iterators")
flatten = find("torch.utils._pytree", "tree_flatten")
unflatten = find("torch.utils._pytree", "tree_unflatten")
# Without these, a scripted module can be cast, but is refused a change of place.
LISTS_SCRIPT_ATTRIBUTES = bool(_list_script_module and flatten and unflatten)


# What an RNN knows of its weights, and renews itself. Under other names they are walked, slowly.
RNN_NAMES_AND_REFERENCES = {"_all_weights", "_flat_weights_names", "_flat_weight_refs"}
# Where an optimizer keeps its hooks. Under other names they are walked like a user's attributes.
OPTIMIZER_HOOKS = [
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def may_rename_keys(model: Module) -> bool:
    """Return whether code beyond torch's loader sees a state dict first. If unknown, it may."""
    for module in model.modules():
        loaders = (module.load_state_dict, getattr(module, "_load_from_state_dict", None))
        if getattr(module, "_load_state_dict_pre_hooks", True) or not all(
            str(getattr(loader, "__module__", "")).startswith("torch.") for loader in loaders
        ):
            return True
    return False


def script_attributes(module: Module) -> list[str]:
    if not LISTS_SCRIPT_ATTRIBUTES:
        return []
    return [name for name, _ in _list_script_module(module)["named_attributes"]]


def pytree_entry(cls: type) -> Any:
    """Return how torch's pytrees take `cls` apart. With None, it is entered by its attributes."""
    return (find("torch.utils._pytree", "SUPPORTED_NODES") or {}).get(cls)


# Under another name, it is still taken for a loader, by its `__next__`.
LOADER_ITERATOR = "torch._BaseDataLoaderIter"

# Models of transformers and diffusers.


def _ask_model(model: Module, name: str) -> Any:
    if not hasattr(model, name):
        raise LeafError(
            f"({type(model).__name__}) has no {name}, so mldevices can't tell which layers must "
            "stay in float32. Call from_pretrained with dtype=, or upgrade mldevices."
        )
    return getattr(model, name)


def float32_globs(model: Module, dtype: torch.dtype) -> list[str]:
    """Return what transformers searches a tensor's name for, to keep it in float32."""
    if hasattr(model, "_get_dtype_plan"):
        return list(model._get_dtype_plan(dtype))
    # Before version 5.
    return list(_ask_model(model, "_keep_in_fp32_modules") or ()) if dtype == torch.float16 else []


def float32_layers(model: Module) -> list[str]:
    """Return the names of the layers that diffusers keeps in float32."""
    layers = _ask_model(model, "_keep_in_fp32_modules") or []
    return [layers] if isinstance(layers, str) else list(layers)


# Autograd.


def wrap_backward(around: Callable[[Callable[..., Any], tuple[Any, ...], bool], Any]) -> None:
    """Call `around(engine, inputs, may_be_unused)` for each backward pass.

    Without this, a gradient that is asked for by its input stops at a piped parameter.
    """
    run = find("torch", "autograd._engine_run_backward")

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        may_be_unused = args[5] if len(args) > 5 else kwargs.pop("allow_unreachable")
        return around(
            lambda *two: run(*args[:4], *two, *args[6:], **kwargs), args[4], may_be_unused
        )

    if run:
        torch.autograd._engine_run_backward = wrapped


# DistributedDataParallel.

# Its first step in a forward pass. Without that, its parameters are refused a change.
DDP_ENTRY = "_pre_forward"
HAS_DDP_ENTRY = find("torch", "nn.parallel.DistributedDataParallel._pre_forward") is not None
_remove_ddp_hooks = find("torch", "nn.parallel.DistributedDataParallel._remove_autograd_hooks")
_ddp_log = find("torch", "nn.parallel.DistributedDataParallel._get_ddp_logging_data")


def why_ddp_is_fixed(ddp: Module) -> str:
    """Return why `set_up_ddp_again` would lose something, if it would."""
    if not (_remove_ddp_hooks and _ddp_log and hasattr(ddp, "_comm_hooks")):
        return f"mldevices can't set it up again with torch {torch.__version__}"
    has_builtin_hook = _ddp_log(ddp).get("comm_hook") and not ddp._comm_hooks
    steps_early = any(hasattr(p, "_in_backward_optimizers") for p in ddp.parameters())
    delays = getattr(ddp, "_delay_all_reduce_params", None)
    if has_builtin_hook or steps_early or delays or getattr(ddp, "mixed_precision", None):
        return "it has mixed_precision, a delayed all-reduce or hooks that can't be made again"
    return ""


def set_up_ddp_again(ddp: Module) -> None:
    """Give it new buckets and hooks, as unpickling does. Nothing is sent to other ranks."""
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    _remove_ddp_hooks(ddp)
    ddp._has_rebuilt_buckets = ddp._static_graph_delay_allreduce_enqueued = False
    ddp.__setstate__(dict(vars(ddp)))
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
