"""``load(path, dev, into=model)``: choosing what in a file is the model's."""

import re
import sys
from typing import Any

from mldevices.adaptors.move.general import Progress
from mldevices.adaptors.walk.paths import format_path
from mldevices.checkpoints.names import Match, Names, listed, matches
from mldevices.checkpoints.source import Source, refusal
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, quote, warn

_BUILD_IT = (
    "Build the model with real weights, or under accelerate's init_empty_weights(), which gives "
    "buffers their values"
)


def load_into(model: Any, source: Source, dev: Device, progress: Progress) -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise DeviceError(
            f"into= takes a torch module, not a {type(model).__name__}. For anything else, put "
            "what load(path, dev) gives in it yourself."
        )
    from mldevices.adaptors.libraries.torch.filling import Filling

    filling = Filling(model, dev)
    with source.opened() as data:
        match = _choose(source.path, filling, data)
        unfilled = filling.unfilled(match.keys)
        if unfilled:
            raise refusal(
                source.path,
                f"has no values for {listed(unfilled)}, which the model has on the meta device "
                f"and never saves. {_BUILD_IT}",
            )
        _check_unused(source.path, model, match)
        return filling.fill(match.keys, match.state, progress)


def _check_unused(path: str, model: Any, match: Match) -> None:
    """Refuse a file of a larger model. A head that `from_pretrained` drops is only warned of."""
    used, prefix = set(match.keys.values()), match.prefixes[1]
    unused = [key for key in match.state if key not in used]
    wrong = [key for key in unused if str(key).startswith(prefix)]
    if hasattr(model, "from_pretrained"):
        layers = {re.sub(r"\d+", "", key) for key in used}
        wrong = [key for key in wrong if re.sub(r"\d+", "", str(key)) in layers]
    if wrong:
        raise refusal(
            path,
            f"has entries that the model lacks: {listed(wrong)}. Build the model that it was saved "
            "from, or take what you need from load(path, dev)",
        )
    if unused:
        warn(str(refusal(path, f"has entries that the model lacks: {listed(unused)}")))


def _choose(path: str, filling: Any, data: Any) -> Match:
    tries = [matches(names, data) for names in _ways_to_name(filling)]
    found = min(tries, key=lambda found: (not found[0].keys, len(found[0].missing)))
    if found[0].missing:
        raise refusal(path, _explain_missing(found[0]))
    faults = [filling.faults(match.keys, match.state) for match in found]
    fitting = [match for match, wrong in zip(found, faults) if not wrong]
    if not fitting:
        wrong = faults[0]
        more = f"; and {len(wrong) - 10} more" if len(wrong) > 10 else ""
        raise refusal(path, f"does not fit the model: {'; '.join(wrong[:10])}{more}")
    if len(fitting) > 1 and filling.needed:
        places = ", ".join(map(_where, fitting[:10]))
        raise refusal(
            path,
            f"has several sets of weights that fit the model: {places}. "
            "Take one from x = load(path, dev), and give it to the model's load_state_dict",
        )
    return fitting[0]


def _ways_to_name(filling: Any) -> list[Names]:
    """Return the model's names and, if it has a PEFT adapter, those in that adapter's file."""
    whole = Names({name: name for name in filling.tensors}, filling.needed)
    model, peft = filling.model, sys.modules.get("peft")
    adapters = list(getattr(model, "peft_config", None) or ())
    active = adapters[0] if len(adapters) == 1 else getattr(model, "active_adapter", None)
    if peft is None or active not in adapters:
        return [whole]
    saved = peft.get_peft_model_state_dict(
        model, dict(filling.state), active, save_embedding_layers=False
    )
    own = {id(x): name for name, x in filling.state.items()}
    if not saved or not all(id(x) in own for x in saved.values()):
        return [whole]
    known = {name: own[id(x)] for name, x in saved.items()}
    adapted = set(known.values())
    # The base model's weights may stay as they are, if it has any.
    empty = [n for n in filling.needed if filling.is_empty(n[0]) and adapted.isdisjoint(n)]
    return [whole, Names(whole.known | known, [[name] for name in known] + empty)]


def _where(match: Match) -> str:
    prefix = match.prefixes[1]
    return format_path(match.path) + (f" under {quote(prefix)}" if prefix else "")


def _explain_missing(match: Match) -> str:
    place = f" in {format_path(match.path)}" if match.path else ""
    problem = f"lacks{place} what the model needs: {listed(match.missing)}"
    ours, theirs = match.prefixes
    if ours or theirs:
        problem += (
            f". That is with the file's prefix {quote(theirs)} read as the model's {quote(ours)}"
        )
    elif match.state and not match.keys:
        problem += f". Its own names begin with {listed(list(match.state)[:3])}"
    return (
        f"{problem}. To fill only a part of a model that has real weights, call its "
        "load_state_dict with strict=False"
    )
