"""A site's job_submit.lua for its twin, cut off from files, processes and the network."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from atf.cluster.shape import Shape
from atf.conf.siteconf import SiteConf
from atf.errors import BadInput

NAME = "job_submit.lua"
BARRED = "atf-twin-cannot-run-the-filter:"
"""Stands in Slurm's reply where the filter failed, or reached for what a twin does not give it."""
_MAX_BYTES = 2**20


def text_of(site: SiteConf) -> bytes:
    path = site.gres_path.with_name(NAME)
    if "lua" not in site.slurm.value("JobSubmitPlugins"):
        raise BadInput(f"--submit-filter: {site.slurm.place.path} has no JobSubmitPlugins=lua")
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise BadInput(f"--submit-filter needs {path}, a plain file of up to 1 MiB")
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def with_filter(shape: Shape, text: bytes) -> Shape:
    # Lua reads a file past a byte-order mark or a #! line, but not a string.
    text = text.removeprefix(b"\xef\xbb\xbf")
    text = b"--" + text if text.startswith(b"#") else text
    literal = "".join(f"\\{byte}" for byte in text)
    wrapper = Path(__file__).with_suffix(".lua").read_text()
    program = f'local SITE_FILTER, BARRED = "{literal}", "{BARRED}"\n{wrapper}'
    return replace(
        shape,
        settings={**shape.settings, "JobSubmitPlugins": "lua"},
        files={**shape.files, NAME: program},
    )
