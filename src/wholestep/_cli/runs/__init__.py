"""The commands that look at tracked runs and their artifacts. Each imports what it needs when it runs."""

import enum
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from wholestep._base.errors import ArgumentError
from wholestep._base.text import printable
from wholestep._cli.runs.formats import Format

app = typer.Typer()

PANEL = "Runs"
RUN_HELP = "An id, a unique start of one, a name, or `latest`."

_Run = Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)]
_Runs = Annotated[list[str], typer.Argument(metavar="RUN...", help=RUN_HELP, show_default=False)]
_Format = Annotated[Format, typer.Option("--format", "-f", help="How to print.")]


class _Status(enum.StrEnum):
    running = "running"
    finished = "finished"
    failed = "failed"
    killed = "killed"
    crashed = "crashed"
    damaged = "damaged"


@app.command(rich_help_panel=PANEL)
def runs(
    experiment: Annotated[str | None, typer.Option("--experiment", "-e", help="Only this experiment.")] = None,
    tag: Annotated[list[str] | None, typer.Option("--tag", "-t", help="Only with this tag. Repeat for all of.")] = None,
    status: Annotated[list[_Status] | None, typer.Option("--status", "-s", help="Repeat for any of.")] = None,
    group: Annotated[str | None, typer.Option(help="Only this group.")] = None,
    parent: Annotated[str | None, typer.Option(metavar="RUN", help="Only the children of this run.")] = None,
    sort: Annotated[str | None, typer.Option(metavar="KEY", help="Put the best at this metric first.")] = None,
    key: Annotated[list[str] | None, typer.Option("--key", "-k", help="A metric for the table. Repeatable.")] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=0, help="At most this many; 0 for all. A terminal gets 30.")
    ] = None,
    form: _Format = Format.table,
) -> None:
    """List runs, newest first."""
    from wholestep import track
    from wholestep._cli.runs import views

    statuses = [one.value for one in status or ()]
    found = track.runs(experiment=experiment, tags=tag or (), status=statuses, group=group, parent=parent, sort=sort)
    views.list_runs(found, keys=[*([sort] if sort else []), *(key or [])], limit=limit, form=form)


@app.command(rich_help_panel=PANEL)
def show(run: _Run = "latest", form: _Format = Format.table) -> None:
    """Show everything about a run."""
    from wholestep import track
    from wholestep._cli.runs import details

    details.show(track.get_run(run), form)


@app.command(rich_help_panel=PANEL)
def compare(
    runs: _Runs,
    everything: Annotated[bool, typer.Option("--all", help="Also the parameters that are the same.")] = False,
    form: _Format = Format.table,
) -> None:
    """Put runs side by side: the parameters that differ, and the results with the best marked."""
    from wholestep._cli.runs import views

    views.compare(views.readable(runs), everything=everything, form=form)


@app.command(rich_help_panel=PANEL)
def metrics(
    run: _Run = "latest",
    key: Annotated[str | None, typer.Option("--key", "-k", help="Print every point of this metric.")] = None,
    form: _Format = Format.table,
) -> None:
    """List a run's metrics, or the points of one."""
    from wholestep._cli.runs import views

    (record,) = views.readable([run])
    if key is None:
        views.list_metrics(record.metrics, form)
    else:
        views.list_points(record.history(key), form)


@app.command(rich_help_panel=PANEL)
def plot(
    runs: _Runs,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf file.")],
    key: Annotated[list[str] | None, typer.Option("--key", "-k", help="Only this metric. Repeatable.")] = None,
    smooth: Annotated[float, typer.Option(min=0, max=0.999, help="The moving average's weight on the past.")] = 0,
    log: Annotated[bool, typer.Option("--log", help="Use a log scale.")] = False,
) -> None:
    """Draw the metrics of runs into an image file."""
    from wholestep._cli.runs import figure, output as out, views

    figure.save(views.readable(runs), output, keys=key or [], smoothing=smooth, log=log)
    out.say(printable(f"Wrote {output}"))


@app.command(rich_help_panel=PANEL)
def artifacts(
    ref: Annotated[str | None, typer.Argument(metavar="[REF]", help="NAME, NAME:v3 or NAME:ALIAS.")] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="PATH", help="Fetch it to here.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Let fetching replace files.")] = False,
    run: Annotated[str | None, typer.Option("--run", metavar="RUN", help="Only those this run made or used.")] = None,
    kind: Annotated[str | None, typer.Option(help="Only this kind.")] = None,
    form: _Format = Format.table,
) -> None:
    """List artifacts, or fetch one with --output."""
    from wholestep import track
    from wholestep._cli.runs import output as out, views

    if ref is None:
        if output is not None:
            raise ArgumentError("Say which artifact to fetch, as in `wholestep artifacts NAME:latest -o PATH`.")
        views.list_artifacts(track.artifacts(kind=kind, run=run), form)
        return
    chosen = track.get_artifact(ref)
    if output is not None:
        out.say(printable(f"Fetched {chosen.ref} to {chosen.fetch(output, overwrite=force)}"))
    else:
        versions = track.artifacts(chosen.name, kind=kind, run=run)
        views.list_artifacts([one for one in versions if ":" not in ref or one.ref == chosen.ref], form)


@app.command(rich_help_panel=PANEL)
def delete(
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help=RUN_HELP)] = None,
    artifact: Annotated[list[str] | None, typer.Option(metavar="REF", help="An artifact's version.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete runs, or versions of artifacts."""
    from wholestep import track
    from wholestep._cli.runs.output import say
    from wholestep.track._cleanup import deletable, purge_artifact

    # Everything is looked up first: `latest` moves once its target has gone, and one bad name should delete nothing.
    targets: dict[str, tuple[Callable[[str], None], str]] = {}
    targets |= {f"run {r.id} {r.name!r}": (track.delete_run, r.id) for r in map(deletable, runs or ())}
    targets |= {f"artifact {a.ref}": (purge_artifact, a.ref) for a in map(track.get_artifact, artifact or ())}
    if not targets:
        raise ArgumentError("Say what to delete: `wholestep delete RUN...` or `wholestep delete --artifact NAME:v3`.")
    if not yes:
        if not sys.stdin.isatty():
            raise ArgumentError(f"Deleting {', '.join(targets)} cannot be undone, so it needs --yes or a terminal.")
        typer.confirm(printable(f"Delete {', '.join(targets)}?"), abort=True)
    for description, (remove, name) in targets.items():
        remove(name)
        say(f"Deleted {description}")


@app.command(rich_help_panel=PANEL)
def gc(dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False) -> None:
    """Free the space of artifacts that have no alias and belong to no remaining run."""
    from wholestep import track
    from wholestep._cli.runs import output, wording

    garbage = track.gc(dry_run=dry_run)
    verb = "Would remove" if dry_run else "Removed"
    for ref in garbage.versions:
        output.say(f"{verb} {ref}")
    output.say(f"{verb} {garbage.files} file{'s' * (garbage.files != 1)}, {wording.size(garbage.size)}.")
