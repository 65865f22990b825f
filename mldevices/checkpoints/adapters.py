"""Filling a PEFT adapter, by PEFT's own function."""

import os
import sys
from functools import partial
from typing import Any

from mldevices.checkpoints.job import Job
from mldevices.checkpoints.names import nearest
from mldevices.checkpoints.recognise import PEFT
from mldevices.checkpoints.source import reading
from mldevices.errors import listed, quote

# The settings that change nothing in a trained adapter's outputs, or that its names show.
_MAY_DIFFER = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "runtime_config", "lora_dropout", "module_dropout", "rank_dropout"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform"),
    *("layers_pattern", "init_weights", "init_ia3_weights", "prompt_tuning_init"),
}


def fill(job: Job) -> bool:
    """Return False if the file is not that of the model's adapter."""
    model, peft = job.model, sys.modules.get("peft")
    is_adapters = os.path.basename(job.source.path) in PEFT
    adapters = list(getattr(model, "peft_config", None) or ())
    active: Any = adapters[0] if len(adapters) == 1 else getattr(model, "active_adapter", None)
    if peft is None or active not in adapters:
        if is_adapters and hasattr(model, "from_pretrained"):
            raise job.refusal(
                "lacks what the model needs, as it is a PEFT adapter and the model has no active "
                "one. Load the base model, and add the adapter with PeftModel.from_pretrained"
            )
        return False
    from mldevices.adaptors.torch.state_dicts import Saved

    saved, needed = Saved(model), _names(peft, model, active)
    with job.source.opened() as data:
        found = nearest([[name] for name in needed], data)
        if not is_adapters and not (found[0].keys and nearest(saved.needed, data)[0].missing):
            return False
        match = job.the_one([match for match in found if match.keys] or found[:1], data)
        _check_config(job, peft, model.peft_config[active])
        state = match.renamed(needed)
        saved.convert(state)
        if match.outside():
            raise job.refusal(f"has entries that the model lacks: {listed(match.outside())}")
        job.fill(partial(_load, job, peft, active, needed, state), list(state.values()))
    return True


def _names(peft: Any, model: Any, adapter: str) -> dict[str, str | None]:
    """Return the names in an adapter's file, each with the model's own if it has that tensor."""
    state = model.state_dict(keep_vars=True)
    own = {id(x): name for name, x in state.items()}
    saved = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    return {name: own.get(id(x)) for name, x in saved.items()}


def _load(job: Job, peft: Any, adapter: str, needed: dict[str, Any], state: Any) -> None:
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


def _check_config(job: Job, peft: Any, config: Any) -> None:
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
