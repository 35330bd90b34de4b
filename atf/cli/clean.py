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
    "--atf-workdir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=Path(),
    help="The runs' --atf-workdir, if it was not the current folder.",
)
def command(workdir: Path) -> None:
    """Cancel the jobs and remove the files of your dead runs.

    Runs that are alive, on this host or another, and all other jobs are left alone.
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

    dead = sweep.dead_runs(folders.values())
    cancelled = sweep.cancel_runs(slurm, {folder.name for folder in dead})
    for folder in dead:
        workspace.remove(folder)
        click.echo(f"removed the dead run {folder}")
    if cancelled:
        click.echo(f"cancelled jobs {', '.join(cancelled)}")
    others = {*folders, *filter(None, map(sweep.run_of, jobs))} - {folder.name for folder in dead}
    for name in sorted(others):
        why = "it is alive" if name in folders else "its work folder cannot be seen from here"
        click.echo(f"left {name} alone: {why}")
    if not dead:
        click.echo("nothing to clean")
