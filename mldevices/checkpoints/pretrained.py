"""Filling a model of transformers or diffusers: `from_pretrained` makes a twin to take from."""

import os
import re
from collections.abc import Callable, Iterator, Set
from typing import Any

from mldevices.adaptors.walk.registry import table_name
from mldevices.checkpoints.job import Job
from mldevices.checkpoints.names import COMPILED, renamed
from mldevices.checkpoints.recognise import DIFFUSERS, TRANSFORMERS, folder_of
from mldevices.checkpoints.source import reading
from mldevices.errors import DeviceError, listed, quote, summarize
from mldevices.interrupts import raise_if_interrupt

# A model and the loading info that `from_pretrained` gives.
Loaded = tuple[Any, dict[str, Any]]
_HOW = {"output_loading_info": True, "ignore_mismatched_sizes": True, "local_files_only": True}


def fill(job: Job, otherwise: Callable[[Job], None]) -> None:
    """`otherwise` is for other modules, and for one that its config doesn't describe."""
    from mldevices.adaptors.torch.state_dicts import Twin

    model = dict(job.model.named_children()).get(COMPILED, job.model)
    bases = set(map(table_name, type(model).__mro__))
    is_transformers = "transformers.PreTrainedModel" in bases
    folder = folder_of(job.source, TRANSFORMERS if is_transformers else DIFFUSERS)
    if not (is_transformers or ("diffusers.ModelMixin" in bases and folder)):
        return otherwise(job)

    is_empty = any(p.is_meta for p in model.parameters())
    dtype, is_final = _dtype(job, model, is_empty, is_transformers)
    try:
        twin, info = _best_twin(job, model, folder, dtype, is_transformers)
    except DeviceError:
        raise
    except Exception as error:  # Its constructor needs more than a config, say.
        raise_if_interrupt(error)
        twin, info = None, {"error": summarize(error)}
    generation = _generation_config(job, model, twin, folder) if folder else None

    pair = None if twin is None else Twin(model, twin, is_final)
    if pair and pair.has_the_same_form():
        _check(job, pair.names, pair.spare, info)
        dev = job.dev.with_options(dtype=None) if is_final else job.dev
        job._replace(dev=dev).fill(pair.load, pair.values.values(), pair.prepare)
        if is_transformers:
            _take_config(model, twin, is_final)
    else:
        why = f"failed: {info['error']}" if twin is None else "builds other layers from its config"
        del twin, pair
        try:
            otherwise(job)
        except DeviceError as refusal:
            refusal.args = (f"{refusal} That was by load_state_dict, as from_pretrained {why}.",)
            raise
    if generation is not None:
        model.generation_config = generation
    if is_empty:  # One that has weights may be in the middle of training.
        job.model.eval()
    return None


def _dtype(job: Job, model: Any, is_empty: bool, has_auto: bool) -> tuple[Any, bool]:
    """Return the dtype for `from_pretrained`, and whether the model is to get the twin's."""
    from mldevices.adaptors.torch.tensors import DTYPES

    options, float32 = job.dev.adaptor, DTYPES["float32"]
    is_mixed = not is_empty and len({p.dtype for p in model.parameters()}) > 1
    if options.dtype is None and not (options.strict or is_mixed):
        # Nobody chose float32 for an empty model, unless its config says so.
        is_open = has_auto and is_empty and model.dtype == float32
        return "auto" if is_open else model.dtype, True
    is_plain = options.dtype in ("float16", "bfloat16", "float32", "float64")
    if is_plain and not (options.skip or options.strict):
        return DTYPES[options.dtype], True
    return model.dtype if model.dtype.itemsize > 4 else float32, False


def _best_twin(
    job: Job, model: Any, folder: str | None, dtype: Any, is_transformers: bool
) -> Loaded:
    make: Callable[..., Loaded] = type(model).from_pretrained
    if not is_transformers:
        return make(folder, torch_dtype=dtype, **_HOW)
    how = {**_HOW, "config": model.config, "dtype": dtype, "trust_remote_code": False}
    if folder:
        return make(folder, **how)
    made = []
    for state in _states(job, model):
        made.append(make(None, state_dict=state, **how))
        if not made[-1][1]["missing_keys"]:
            break
    return min(made, key=lambda twin: len(twin[1]["missing_keys"]))


def _states(job: Job, model: Any) -> Iterator[dict[Any, Any]]:
    """Yield the model's part of a file with our names and with its own, the likelier first."""
    from mldevices.adaptors.torch.state_dicts import Saved

    saved = Saved(model)
    with job.source.opened() as data:
        match = job.choose(saved, data)
        ours, own = match.renamed(saved.shapes), renamed(match.state, str)
        both = [own] if list(own) == list(ours) else [own, ours] if match.missing else [ours, own]
        for state in both:
            saved.convert(state)
            yield {name: x for name, x in state.items() if hasattr(x, "shape")}


def _check(job: Job, names: Set[str], spare: Set[str], info: dict[str, Any]) -> None:
    """`from_pretrained` makes up what a file lacks, and drops layers. Both give a wrong model."""
    wrong = sorted(key for key in info["mismatched_keys"] if key[0] in names)
    if wrong:
        name, theirs, ours = wrong[0]
        raise job.refusal(
            f"does not fit the model: {quote(name, 200)} has the shape {tuple(theirs)}, and the "
            f"model's {tuple(ours)}. For a new head, call from_pretrained, and pipe the model"
        )
    missing = sorted(names & set(info["missing_keys"]))
    if missing:
        raise job.refusal(
            f"lacks what the model needs: {listed(missing)}. For a new head, call "
            "from_pretrained, which gives it random weights, and pipe the model"
        )
    unused = {*info["unexpected_keys"], *spare} - {*names, *info["missing_keys"]}
    layers = {re.sub(r"\d+", "", name) for name in names} if unused else set()
    extra = sorted(key for key in unused if re.sub(r"\d+", "", key) in layers)
    if extra:
        raise job.refusal(
            f"has entries that the model lacks: {listed(extra)}. Build the model that it was saved "
            "from, or call from_pretrained, which drops them"
        )


def _take_config(model: Any, twin: Any, with_dtypes: bool) -> None:
    twins = dict(twin.named_modules())
    for name, module in model.named_modules() if with_dtypes else ():
        theirs = getattr(vars(twins.get(name, module)).get("config"), "dtype", None)
        if theirs is not None and "config" in vars(module):
            module.config.dtype = theirs
    if twin.config.name_or_path not in (None, "", "None"):
        model.name_or_path = model.config.name_or_path = twin.config.name_or_path


def _generation_config(job: Job, model: Any, twin: Any, folder: str) -> Any:
    ours = getattr(model, "generation_config", None)
    if twin is None and ours and os.path.exists(os.path.join(folder, "generation_config.json")):
        with reading(job.source.path):
            return type(ours).from_pretrained(folder)
    return getattr(twin, "generation_config", None)
