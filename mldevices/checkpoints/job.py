"""What the ways to fill a model have in common."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from mldevices.adaptors.transaction import Progress
from mldevices.checkpoints.names import Match, nearest
from mldevices.checkpoints.source import Source, refusal
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, listed, summarize
from mldevices.interrupts import raise_if_interrupt

if TYPE_CHECKING:
    from mldevices.adaptors.torch.state_dicts import Saved


class Job(NamedTuple):
    """One call of ``load(path, dev, into=model)``."""

    model: Any
    source: Source
    dev: Device
    progress: Progress

    def refusal(self, problem: str) -> DeviceError:
        return refusal(self.source.path, problem)

    def choose(self, saved: "Saved", data: Any) -> Match:
        """Return the state dict in `data` that is most like the model's."""
        found = nearest(saved.needed, data)
        fitting = [match for match in found if match.keys and saved.fits(match.keys, match.state)]
        return self.the_one(fitting or found[:1], data)

    def the_one(self, found: list[Match], data: Any) -> Match:
        match = found[0]
        # A state dict that lacks something, as it stands, may look like its own parts.
        if len(found) > 1 and (match.key() or not match.missing):
            raise self.refusal(
                "has several sets of weights that fit the model. Choose one with key=, from "
                + listed(match.key() for match in found)
            )
        self.source.check(match.state if match.keys else data)
        return match

    def fill(self, load: Callable[[], object], values: Iterable[Any], prepare: Any = None) -> None:
        """Run the model's loader, and move the model."""
        from mldevices.adaptors.torch import loading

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
