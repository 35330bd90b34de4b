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

    def __contains__(self, defect_id: object) -> bool:
        """Whether it is named, by its id or by `all`. `none` outweighs `all`."""
        return defect_id in self._named or self._named & {"all", "none"} == {"all"}

    def fails(self, defect_id: str, *, is_harmful: bool) -> bool:
        return defect_id not in self and (is_harmful or "none" in self._named)

    def failing(self, seen: Iterable[Defect], nodes: Sequence[Node]) -> list[Defect]:
        return [each for each in seen if self.fails(each.id, is_harmful=is_harmful(each, nodes))]
