"""Rules about real cards: what the driver must show a task, given what Slurm granted it."""

from atf.rules.cards.promises import violations

__all__ = ["violations"]
