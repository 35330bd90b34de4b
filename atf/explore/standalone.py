"""A sandbox's configuration, freed of what belongs to this machine and this run."""

from __future__ import annotations

import itertools
import re

from atf.cluster.sandbox import Sandbox


def configuration(sandbox: Sandbox) -> dict[str, str]:
    """slurm.conf and gres.conf, with the placeholders that repeat.sh fills in."""
    ports = itertools.count()
    files = {}
    for name in ("slurm.conf", "gres.conf"):
        text = (sandbox.path / name).read_text().replace(str(sandbox.path), "@DIR@")
        text = re.sub(r"^(Slurmd?User)=.*", r"\1=@USER@", text, flags=re.MULTILINE)
        text = re.sub(r"^(PluginDir|CommunicationParameters)=.*\n", "", text, flags=re.MULTILINE)
        text = re.sub(r"(?<=localhost\()[\d.]+|(?<=NodeAddr=)[\d.]+", "@ADDRESS@", text)
        files[name] = re.sub(r"(?<=Port=)\d+", lambda _: f"@PORT{next(ports)}@", text)
    return files
