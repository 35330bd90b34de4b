"""Which known defects fail a run on somebody's cluster: `--atf-accept-defect`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from atf.cluster.node import Node
from atf.defects import Defect, find, is_harmful
from atf.errors import BadInput


class Acceptance:
    def __init__(self, settings: Iterable[str]) -> None:
        self._named = set(re.findall(r"""[^\s,'"]+""", " ".join(settings)))
        try:
            for word in self._named - {"all", "none"}:
                find(word)
        except BadInput as error:
            raise BadInput(f"--atf-accept-defect: {error}; or give all or none") from None

    def failing(self, seen: Iterable[Defect], nodes: Sequence[Node]) -> list[Defect]:
        """By default the harmful ones that are not named. `none` outweighs `all`."""
        others = [defect for defect in seen if defect.id not in self._named]
        if "none" in self._named:
            return others
        return [] if "all" in self._named else [each for each in others if is_harmful(each, nodes)]
