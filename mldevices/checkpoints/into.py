"""``load(path, dev, into=model)``: handing a file to the model's own loader."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from mldevices.adaptors.torch import loading
from mldevices.adaptors.torch.private import may_rename_keys
from mldevices.adaptors.torch.state_dicts import Saved, Twin
from mldevices.adaptors.torch.tensors import DTYPES
from mldevices.adaptors.transaction import Progress
from mldevices.adaptors.walk.registry import pretrained_by
from mldevices.checkpoints.formats import DIFFUSERS, PEFT, TRANSFORMERS, folder_of
from mldevices.checkpoints.names import COMPILED, Match, nearest, renamed
from mldevices.checkpoints.source import Source, reading, refusal
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, listed, quote, summarize
from mldevices.interrupts import clear_frames, raise_if_interrupt


@dataclass
class Job:
    """One call of ``load(path, dev, into=model)``."""

    model: Any
    source: Source
    dev: Device
    progress: Progress
    _closing: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def data(self) -> object:
        """All that the checkpoint holds. It is opened once, and only if we must read it."""
        return self._closing.enter_context(self.source.opened())

    def close(self) -> None:
        """Let go of the checkpoint, and of the memory that `data` has read or mapped."""
        vars(self).pop("data", None)
        self._closing.close()

    def refusal(self, problem: str) -> DeviceError:
        return refusal(self.source.path, problem)

    def choose(self, saved: Saved) -> Match:
        """Return the checkpoint's state dict that is most like the model's."""
        found = nearest(saved.needed, self.data)
        fitting = [match for match in found if match.keys and saved.fits(match.keys, match.state)]
        return self.the_one(fitting or found[:1])

    def the_one(self, found: list[Match]) -> Match:
        match = found[0]
        # If the whole file is the best match but lacks a tensor, its parts may match as well.
        # The missing tensor is then the fault to report, and the loader does that.
        if len(found) > 1 and (match.key() or not match.missing):
            raise self.refusal(
                "has several sets of weights that fit the model. Choose one with key=, from "
                + listed(match.key() for match in found)
            )
        self.source.check(match.state if match.keys else self.data)
        return match

    def fill(
        self,
        load: Callable[[], object],
        values: Iterable[object],
        prepare: loading.Prepare | None = None,
    ) -> None:
        """Run the model's loader, and move the model."""

        def explained() -> None:
            try:
                load()
            except DeviceError:
                raise
            except Exception as error:
                raise_if_interrupt(error)
                text = summarize(error, 2000).rstrip(".")
                raise self.refusal(f"was refused by the model's loader: {text}") from error

        loading.fill(self.model, self.dev, explained, values, self.progress, prepare)


def load_into(model: object, source: Source, dev: Device, progress: Progress) -> None:
    job = Job(model, source, dev, progress)
    try:
        if not (_fill_adapter(job) or _fill_pretrained(job)):
            _fill_module(job)
    except BaseException as error:
        clear_frames(error)  # They must not keep the device's memory.
        raise
    finally:
        job.close()


# Any module, by `load_state_dict`.


def _fill_module(job: Job) -> None:
    saved = Saved(job.model)
    match = job.choose(saved)
    state, outside = match.renamed(saved.shapes), match.outside()
    if list(state) != list(match.state) and may_rename_keys(job.model):
        try:  # A hook may know these names, and do more than rename them.
            return _load(job, saved, match, renamed(match.state, str))
        except DeviceError:
            pass
    if outside:
        raise job.refusal(
            f"has entries that the model lacks: {listed(outside)}. To load only the rest, "
            f"pass key={quote(match.key())}"
        )
    return _load(job, saved, match, state)


def _load(job: Job, saved: Saved, match: Match, state: dict[object, object]) -> None:
    saved.convert(state)
    values = list(state.values())
    clash = saved.clash(state)
    if clash:
        name, other = (quote(name, 200) for name in clash)
        raise job.refusal(
            f"does not fit the model: {name} differs from {other}, but the model ties the two"
        )
    job.fill(partial(_load_state_dict, job, saved, match, state), values)


def _load_state_dict(job: Job, saved: Saved, match: Match, state: dict[object, object]) -> None:
    saved.complete(state, job.model)
    seen: list[tuple[list[str], list[str]]] = []
    # torch's error has the keys only as text. TorchScript hides this method, but runs its hooks.
    register = sys.modules["torch"].nn.Module.register_load_state_dict_post_hook
    with register(job.model, lambda _, keys: seen.append(keys)):
        try:
            job.model.load_state_dict(state)
        except RuntimeError as error:
            missing, extra = seen[-1] if seen else ((), ())
            if missing or extra:
                raise job.refusal(_explain(match, missing, extra)) from error
            raise


def _explain(match: Match, missing: Collection[str], extra: Collection[str]) -> str:
    place = f" in {quote(match.key())}" if match.key() else ""
    if not missing:
        return (
            f"has entries{place} that the model lacks: {listed(extra)}. Build the model that it "
            "was saved from, or take what you need from load(path, dev)"
        )
    problem = f"lacks{place} what the model needs: {listed(missing)}"
    ours, theirs = match.prefixes
    if ours or theirs:
        problem += (
            f". That is with the file's prefix {quote(theirs)} read as the model's {quote(ours)}"
        )
    elif match.state and not match.keys:
        return f"{problem}. Its own names begin with {listed(list(match.state)[:3])}"
    if extra:
        problem += f". The model lacks its {listed(extra)}"
    return f"{problem}. Build the model that it was saved from, or load into the part that it has"


# A PEFT adapter, by PEFT's own function.

# The settings that change nothing in a trained adapter's outputs, or that its names show.
_MAY_DIFFER = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "runtime_config", "lora_dropout", "module_dropout", "rank_dropout"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform"),
    *("layers_pattern", "init_weights", "init_ia3_weights", "prompt_tuning_init"),
}


def _fill_adapter(job: Job) -> bool:
    """Return False if the file is not that of the model's adapter."""
    model, peft = job.model, sys.modules.get("peft")
    is_adapter_file = os.path.basename(job.source.path) in PEFT
    adapters = list(getattr(model, "peft_config", None) or ())
    active: str | None = (
        adapters[0] if len(adapters) == 1 else getattr(model, "active_adapter", None)
    )
    if peft is None or active is None or active not in adapters:
        if is_adapter_file and hasattr(model, "from_pretrained"):
            raise job.refusal(
                "lacks what the model needs, as it is a PEFT adapter and the model has no active "
                "one. Load the base model, and add the adapter with PeftModel.from_pretrained"
            )
        return False
    saved, needed = Saved(model), _adapter_names(peft, model, active)
    found = nearest([[name] for name in needed], job.data)
    if not is_adapter_file and not (found[0].keys and nearest(saved.needed, job.data)[0].missing):
        return False
    match = job.the_one([match for match in found if match.keys] or found[:1])
    _check_adapter_config(job, peft, model.peft_config[active])
    state = match.renamed(needed)
    saved.convert(state)
    if match.outside():
        raise job.refusal(f"has entries that the model lacks: {listed(match.outside())}")
    job.fill(partial(_load_adapter, job, peft, active, needed, state), list(state.values()))
    return True


def _adapter_names(peft: ModuleType, model: Any, adapter: str) -> dict[str, str | None]:
    """Return the names in an adapter's file, each with the model's own if it has that tensor."""
    state = model.state_dict(keep_vars=True)
    own = {id(x): name for name, x in state.items()}
    saved = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    return {name: own.get(id(x)) for name, x in saved.items()}


def _load_adapter(
    job: Job,
    peft: ModuleType,
    adapter: str,
    needed: dict[str, str | None],
    state: dict[object, object],
) -> None:
    given = set(state)
    missing, extra = peft.set_peft_model_state_dict(job.model, state, adapter)[:2]
    left = {*missing, None}
    missing = [name for name, own in needed.items() if own in left and name not in given]
    if missing:
        raise job.refusal(f"lacks what the model's adapter needs: {listed(missing)}")
    # Prompt tuning's one tensor goes in by another way, and is still reported.
    extra = [name for name in extra if name not in needed]
    if extra:
        raise job.refusal(f"has entries that the model lacks: {listed(extra)}")


def _check_adapter_config(job: Job, peft: ModuleType, config: Any) -> None:
    """The same weights give other outputs under other settings, such as `lora_alpha`."""
    folder = os.path.dirname(job.source.path) or "."
    if not os.path.exists(os.path.join(folder, "adapter_config.json")):
        return
    with reading(job.source.path):
        theirs, ours = peft.PeftConfig.from_pretrained(folder).to_dict(), config.to_dict()
    for name, value in theirs.items():
        pair = [list(x) if isinstance(x, tuple) else x for x in (value, ours.get(name))]
        # Only a named way to start, such as "pissa", changes the base model.
        is_start = name == "init_lora_weights" and {*pair} <= {True, False, "gaussian"}
        if pair[0] != pair[1] and name not in _MAY_DIFFER and not is_start:
            raise job.refusal(
                f"is of an adapter with {name}={quote(pair[0])}, and the model's has "
                f"{quote(pair[1])}. Build the adapter from PeftConfig.from_pretrained(folder)"
            )


# A model of transformers or diffusers: `from_pretrained` makes a twin to take the weights from.

# A model and the loading info that `from_pretrained` gives.
Loaded = tuple[Any, dict[str, Any]]
_HOW = {"output_loading_info": True, "ignore_mismatched_sizes": True, "local_files_only": True}


def _fill_pretrained(job: Job) -> bool:
    """Return False if `from_pretrained` is not for this model and this file."""
    model = dict(job.model.named_children()).get(COMPILED, job.model)
    package = pretrained_by(type(model))
    is_transformers = package == "transformers"
    folder = folder_of(job.source, TRANSFORMERS if is_transformers else DIFFUSERS)
    if not (is_transformers or (package and folder)):
        return False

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
        _check_twin(job, pair.names, pair.spare, info)
        job.close()  # The twin has all that is needed.
        if is_final:
            job.dev = job.dev.with_options(dtype=None)
        job.fill(pair.load, pair.values.values(), pair.prepare)
        if is_transformers:
            _take_config(model, twin, is_final)
    else:
        why = f"failed: {info['error']}" if twin is None else "builds other layers from its config"
        del twin, pair
        try:
            _fill_module(job)
        except DeviceError as refusal:
            refusal.args = (f"{refusal} That was by load_state_dict, as from_pretrained {why}.",)
            raise
    if generation is not None:
        model.generation_config = generation
    if is_empty:  # One that has weights may be in the middle of training.
        job.model.eval()
    return True


def _dtype(job: Job, model: Any, is_empty: bool, has_auto: bool) -> tuple[object, bool]:
    """Return the dtype for `from_pretrained`, and whether the model is to get the twin's."""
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
    job: Job, model: Any, folder: str | None, dtype: object, is_transformers: bool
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


def _states(job: Job, model: Any) -> Iterator[dict[object, object]]:
    """Yield the model's part of a file with our names and with its own, the likelier first."""
    saved = Saved(model)
    match = job.choose(saved)
    ours, own = match.renamed(saved.shapes), renamed(match.state, str)
    both = [own] if list(own) == list(ours) else [own, ours] if match.missing else [ours, own]
    for state in both:
        saved.convert(state)
        yield {name: x for name, x in state.items() if hasattr(x, "shape")}


def _check_twin(job: Job, names: Set[str], spare: Set[str], info: dict[str, Any]) -> None:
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
    layers = {_without_indices(name) for name in names} if unused else set()
    extra = sorted(key for key in unused if _without_indices(key) in layers)
    if extra:
        raise job.refusal(
            f"has entries that the model lacks: {listed(extra)}. Build the model that it was saved "
            "from, or call from_pretrained, which drops them"
        )


def _without_indices(name: str) -> str:
    """Return what a tensor's name has in common with its name in the other layers of a list."""
    return ".".join("" if part.isdigit() else part for part in name.split("."))


def _take_config(model: Any, twin: Any, with_dtypes: bool) -> None:
    twins = dict(twin.named_modules())
    for name, module in model.named_modules() if with_dtypes else ():
        theirs = getattr(vars(twins.get(name, module)).get("config"), "dtype", None)
        if theirs is not None and "config" in vars(module):
            module.config.dtype = theirs
    if twin.config.name_or_path not in (None, "", "None"):
        model.name_or_path = model.config.name_or_path = twin.config.name_or_path


def _generation_config(job: Job, model: Any, twin: object, folder: str) -> object:
    ours = getattr(model, "generation_config", None)
    if twin is None and ours and os.path.exists(os.path.join(folder, "generation_config.json")):
        with reading(job.source.path):
            return type(ours).from_pretrained(folder)
    return getattr(twin, "generation_config", None)
