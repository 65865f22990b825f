"""``load(path, dev, into=model)``: handing a file to the model's own loader."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from mldevices.checkpoints import adapters, pretrained
from mldevices.checkpoints.job import Job
from mldevices.checkpoints.names import Match, renamed
from mldevices.errors import DeviceError, listed, quote
from mldevices.interrupts import clear_frames


def load_into(job: Job) -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(job.model, torch.nn.Module):
        raise DeviceError(
            f"into= takes a torch module, not a {type(job.model).__name__}. For anything else, put "
            "what load(path, dev) gives in it yourself."
        )
    try:
        if not adapters.fill(job):
            pretrained.fill(job, otherwise=_fill_module)
    except BaseException as error:
        clear_frames(error)  # They must not keep the device's memory.
        raise
    return job.model


def _fill_module(job: Job) -> None:
    from mldevices.adaptors.torch.private import may_rename_keys
    from mldevices.adaptors.torch.state_dicts import Saved

    saved = Saved(job.model)
    with job.source.opened() as data:
        match = job.choose(saved, data)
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


def _load(job: Job, saved: Any, match: Match, state: dict[Any, Any]) -> None:
    saved.convert(state)
    values = list(state.values())
    clash = saved.clash(state)
    if clash:
        name, other = (quote(name, 200) for name in clash)
        raise job.refusal(
            f"does not fit the model: {name} differs from {other}, but the model ties the two"
        )
    job.fill(partial(_load_state_dict, job, saved, match, state), values)


def _load_state_dict(job: Job, saved: Any, match: Match, state: Mapping[Any, Any]) -> None:
    saved.complete(state, job.model)
    seen: list[Any] = []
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


def _explain(match: Match, missing: Any, extra: Any) -> str:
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
