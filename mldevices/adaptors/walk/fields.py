"""What is known of a class's attributes, from the user or from the catalog."""

from typing import NamedTuple

from mldevices.adaptors.walk.kinds import Rule


class Fields(NamedTuple):
    keep_dtype: tuple[str, ...] = ()
    keep_on_host: tuple[str, ...] = ()
    # Records that follow a move whatever they named before.
    follow: tuple[str, ...] = ()

    def merged(self, other: "Fields") -> "Fields":
        return Fields(*(mine + theirs for mine, theirs in zip(self, other)))

    def rule(self, key: object) -> Rule | None:
        """Return the rule for all that is under one attribute."""
        if isinstance(key, str) and key in self.keep_on_host:
            return Rule(stay="its class keeps it on the host")
        return Rule(exact=True) if isinstance(key, str) and key in self.keep_dtype else None


NO_FIELDS = Fields()
