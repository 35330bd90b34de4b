"""What a job or step asks for: keyword arguments, as Slurm's long options."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from atf.cluster.node import Node
from atf.errors import BadInput
from atf.slurm.gres import SHARED, Gres, parse_gres
from atf.slurm.options import GRES_COUNTS, as_words

Option = str | int | bool | Node | Sequence[Node] | None

SITES_CHOICE = "(the site's choice)"
"""As `partition=`, it leaves the partition and the QOS to the site's defaults and filters."""

MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_BINDING_OPTIONS = ("gpu-bind", "tres-bind", "gpus-per-task", "ntasks-per-gpu", "tres-per-task")


@dataclass(frozen=True)
class Request:
    """Long options by name. A flag's value is the empty string."""

    options: Mapping[str, str]

    @classmethod
    def of(cls, **keywords: Option) -> Request:
        """`gpus_per_node=2` is `--gpus-per-node=2`, and `overlap=True` is `--overlap`.

        `node=` and `nodes=[...]` ask for exactly those nodes, and `cpus=` is per task. An option
        that is None or False is left out.
        """
        options: dict[str, str] = {}
        for keyword, value in keywords.items():
            if value is None or value is False:
                continue
            if keyword == "node" or (keyword == "nodes" and not isinstance(value, str | int)):
                nodes = value if isinstance(value, list | tuple) else [value]
                options.update(nodes=str(len(nodes)), nodelist=",".join(map(str, nodes)))
            else:
                name = "cpus-per-task" if keyword == "cpus" else keyword.replace("_", "-")
                options[name] = "" if value is True else str(value)
        return cls(options)

    @classmethod
    def parse(cls, text: str) -> Request:
        """From long options without their dashes: `gpus=2 exclusive`."""
        return cls(dict(word.partition("=")[::2] for word in text.split()))

    def __str__(self) -> str:
        return " ".join(self.argv)

    @property
    def argv(self) -> list[str]:
        return as_words(self.options)

    def with_defaults(self, defaults: Mapping[str, str]) -> Request:
        missing = {name: value for name, value in defaults.items() if name not in self.options}
        return Request({**self.options, **missing})

    def without(self, name: str) -> Request:
        return Request({key: value for key, value in self.options.items() if key != name})

    def has(self, *names: str) -> bool:
        return any(name in self.options for name in names)

    def number(self, name: str) -> int:
        """An option's value; 0 if it is absent, or no plain number."""
        value = self.options.get(name, "")
        return int(value) if value.isdecimal() else 0

    def has_flag(self, flag: str) -> bool:
        return flag in self.options.get("gres-flags", "").split(",")

    @property
    def names_gres(self) -> bool:
        """Whether it says anything about GPUs or shares. A step that does not, inherits."""
        return self.has(*GRES_COUNTS, "ntasks-per-gpu")

    @property
    def binds_gpus(self) -> bool:
        """Whether its tasks may each see only some of its GPUs."""
        return self.has(*_BINDING_OPTIONS)

    @property
    def per_node(self) -> list[Gres]:
        """What it asks for on each of its nodes."""
        return self._gres("gres") + self._gres("gpus-per-node", prefix="gpu:")

    @property
    def per_job(self) -> list[Gres]:
        return self._gres("gpus", prefix="gpu:")

    @property
    def per_socket(self) -> list[Gres]:
        return self._gres("gpus-per-socket", prefix="gpu:")

    @property
    def per_task(self) -> list[Gres]:
        by_tres = (item for item in self._gres("tres-per-task") if item.name != "cpu")
        return [*self._gres("gpus-per-task", prefix="gpu:"), *by_tres]

    @property
    def shares(self) -> Gres | None:
        return next((item for item in self.per_node if item.name in SHARED), None)

    def _gres(self, option: str, prefix: str = "") -> list[Gres]:
        # A test may send nonsense on purpose. Slurm is the one to refuse it.
        with contextlib.suppress(BadInput):
            items = filter(None, self.options.get(option, "").split(","))
            return parse_gres(",".join(prefix + item for item in items))
        return []
