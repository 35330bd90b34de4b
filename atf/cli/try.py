"""`atf try`: what a user's job will get."""

from __future__ import annotations

import json
import os
from pathlib import Path

import click

from atf.cluster import attached
from atf.cluster.site import Site
from atf.conf.siteconf import SiteConf
from atf.errors import AtfError, CouldNotCheck
from atf.scripts import script, text
from atf.scripts.bench import OnCluster, OnTwin
from atf.scripts.trial import Trial
from atf.scripts.trying import Tester


@click.command("try")
@click.option(
    "--like",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Ask no cluster: use a twin of the site whose slurm.conf and gres.conf are in DIR.",
)
@click.option(
    "--submit-filter",
    "runs_filter",
    is_flag=True,
    help="With --like, run DIR/job_submit.lua in the twin, cut off from files and the network.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
@click.argument("words", metavar="SCRIPT | -- sbatch|srun OPTIONS", nargs=-1, required=True)
def command(like: Path | None, runs_filter: bool, as_json: bool, words: tuple[str, ...]) -> None:
    """Show what each rank of a job script will get, without running any of the script.

    Exits with 0 if the job works, 1 if it is refused, can never start or has a step that dies,
    and 2 if it cannot tell.
    """
    if runs_filter and not like:
        raise click.UsageError("--submit-filter needs --like: a cluster runs its own filter")
    trial = Trial(script.Script(" ".join(words)))
    try:
        job = _job(words)
        with Tester(_bench(like, runs_filter), os.environ) as tester:
            trial = tester.with_cures(tester.try_(job))
    except AtfError as error:
        if not as_json:
            raise
        trial.causes.append(str(error))
    if as_json:
        click.echo(json.dumps(trial.as_json(), indent=2))
    else:
        for line, colour in text.report(trial):
            click.secho(line, fg=colour or None)
    raise SystemExit(trial.exit_code)


def _job(words: tuple[str, ...]) -> script.Script:
    if Path(words[0]).name in script.COMMANDS:
        return script.of_command(words, environ=os.environ)
    return script.of_command(["sbatch", "--", *words], environ=os.environ, name=words[0])


def _bench(like: Path | None, runs_filter: bool) -> OnCluster | OnTwin:
    if like:
        return OnTwin(SiteConf.read(like), runs_filter=runs_filter)
    if not attached.is_configured():
        raise CouldNotCheck("this machine reaches no cluster. Name a site's files with --like DIR")
    return OnCluster(Site())
