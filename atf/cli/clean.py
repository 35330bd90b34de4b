"""`atf clean`: removes what killed runs left on an attached cluster."""

from __future__ import annotations

import os
from pathlib import Path

import click

from atf.cluster import attached, sweep, workspace
from atf.cluster.workspace import RUN_NAME, RUNS


@click.command("clean")
@click.option(
    "--workdir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=Path(),
    help="The runs' --atf-workdir, if it was not the current folder.",
)
@click.option(
    "--other-hosts",
    is_flag=True,
    help="Also take the silent runs of other hosts for dead. From here, a paused one looks so too.",
)
def command(workdir: Path, other_hosts: bool) -> None:
    """Cancel the jobs and remove the files of your dead runs.

    Runs that are alive or paused, on this host or another, and all other jobs are left alone.
    """
    slurm = attached.connect()
    folders = {
        folder.name: folder
        for folder in (workdir.resolve() / RUNS).glob("atf-*")
        if RUN_NAME.fullmatch(folder.name) and folder.lstat().st_uid == os.getuid()
    }
    jobs = sweep.own_jobs(slurm)
    # A run whose work folder cannot be seen from here may well be alive.
    named = filter(None, map(sweep.run_folder_of, jobs))
    folders.update({folder.name: folder for folder in named if folder.parent.parent.is_dir()})

    silent = sweep.silent_runs(folders.values())
    afar = {folder.name: host for folder in silent if (host := sweep.other_host(folder))}
    dead = [folder for folder in silent if other_hosts or folder.name not in afar]
    cancelled = sweep.cancel_runs(slurm, {folder.name for folder in dead})
    for folder in dead:
        workspace.remove(folder)
        click.echo(f"removed the dead run {folder}")
    if cancelled:
        click.echo(f"cancelled jobs {', '.join(cancelled)}")
    others = {*folders, *filter(None, map(sweep.run_of, jobs))} - {folder.name for folder in dead}
    for name in sorted(others):
        why = "it is alive" if name in folders else "its work folder cannot be seen from here"
        if name in afar:
            why = f"it may be paused on {afar[name]}. Run this there, or give --other-hosts"
        click.echo(f"left {name} alone: {why}")
    if not dead:
        click.echo("nothing to clean")
