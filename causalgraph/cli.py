"""The command line. Each command imports what it needs, so that --help is instant."""

from __future__ import annotations

import errno
import gc
import io
import json
import os
import sys
import warnings
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from causalgraph.display.text import p_is
from causalgraph.errors import CausalGraphError, CausalGraphWarning

if TYPE_CHECKING:
    from causalgraph.study.running import Results

CHECK_FAILED = 3

_OF_DATA = ("path", "encoding", "decimal", "sheet")
_Decorator = Callable[[Callable[..., None]], Callable[..., None]]
_PATH = click.Path(path_type=Path, readable=False)
_strict = click.option("--strict", is_flag=True, help="Exit with status 3 if a check fails.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON rather than text.")


class _Commands(click.Group):
    """Commands whose errors and warnings are plain lines on standard error."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if sys.stdout is None:
                raise OSError(errno.EBADF, "Standard output is closed")
            return super().main(*args, **kwargs)
        except OSError as error:
            sys.stdout = None  # or Python would try to flush it again at exit
            place = error.filename or "Cannot print the output"
            sys.exit(f"Error: {place}: {error.strerror or error}. Choose another place.")

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings(action="default", category=CausalGraphWarning):
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except CausalGraphError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException(
                "The study does not fit in memory. Save the data as Parquet, which is streamed."
            ) from None


def _show_warning(message: object, *_: object, **__: object) -> None:
    click.echo(f"Warning: {message}", err=True)


def _by_column(pairs: tuple[str, ...]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for pair in pairs:
        column, _, value = pair.rpartition("=")
        if not column:
            raise click.BadParameter(f"{pair!r} names no column. Write it as in age=-9.")
        values.setdefault(column, []).append(value)
    return values


def _fills(pairs: tuple[str, ...]) -> dict[str, str]:
    return {column: values[-1] for column, values in _by_column(pairs).items()}


def _criteria(given: tuple[str, ...]) -> dict[str, Any]:
    criteria: dict[str, Any] = {}
    for text in given:
        column, _, value = (part.strip() for part in text.partition("="))
        end = {">": "min", "<": "max"}.get(column[-1:])
        found = criteria.setdefault(column[:-1].strip() if end else column, {} if end else [])
        if not value or isinstance(found, dict) != bool(end):
            raise click.BadParameter(
                f"Cannot read {text!r}. Give a column levels, as in sex=female, or bounds, as in "
                "'age>=40' and 'age<=65'."
            )
        found.update({end: value}) if end else found.append(value)
    return criteria


def _lone(names: tuple[str, ...]) -> str | tuple[str, ...]:
    return names[0] if len(names) == 1 else names


def _adjustment(names: tuple[str, ...]) -> str | tuple[str, ...]:
    return names[0] if names in [("optimal",), ("minimal",)] else names


def _repeatable(flags: str, metavar: str, text: str, read: Any = tuple) -> _Decorator:
    """An option that may be given several times, whose values `read` makes into one setting."""
    return click.option(
        *flags.split(),
        multiple=True,
        metavar=metavar,
        callback=lambda _, __, values: read(values) if values else None,
        help=f"{text} Repeatable.",
    )


def _together(*parameters: _Decorator) -> _Decorator:
    return lambda command: reduce(lambda inner, each: each(inner), reversed(parameters), command)


_question = _together(
    click.argument("graph"),
    click.option("-t", "--treatment", metavar="NODE", help="Default: the graph's [exposure]."),
    click.option("-y", "--outcome", metavar="NODE", help="Default: the graph's [outcome]."),
    _repeatable("--adjust", "NODE", "A node, or optimal (the default) or minimal.", _adjustment),
    click.option(
        "--strategy", type=click.Choice(["backdoor", "frontdoor", "instrument", "general"])
    ),
    _repeatable("--through", "NODE", "A mediator."),
    _repeatable("--latent", "NODE", "Unmeasured."),
    _repeatable("--selected", "NODE", "Selected on."),
)
_data = _together(
    click.argument("path", metavar="DATA"),
    click.option("--encoding", metavar="NAME", help="Of the data, such as cp1250."),
    click.option("--decimal", metavar="MARK", help="The data's decimal mark: . or ,"),
    click.option("--sheet", metavar="NAME", help="The workbook's sheet."),
)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 done, 1 an error, 2 wrong usage, 3 a check failed under --strict.",
)
@click.version_option(package_name="causalgraph", prog_name="causalgraph")
def main() -> None:
    """Causal studies from a graph and a table of data.

    GRAPH is a file of DOT or dagitty text, or the text itself. DATA is a CSV, Excel, Parquet,
    Stata, SPSS or SAS file.
    """
    from causalgraph.parallel import threads

    # Set before numpy loads: the last digits of a matrix product depend on BLAS's threads. Our own
    # are counted first, or they would follow that limit.
    os.environ.setdefault("OMP_NUM_THREADS", str(threads()))
    for variable in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # Imports make many objects that last, and Python would search them for garbage again and again.
    gc.set_threshold(100_000)


@main.command()
@click.argument("study", type=_PATH)
@click.option("-o", "--out", type=_PATH, default="out", metavar="DIR", help="Default: out.")
@_strict
def run(study: Path, out: Path, strict: bool) -> None:
    """Run a study file; write results.json, report.html, and its tables and figures."""
    from causalgraph.study.file import read_study
    from causalgraph.study.running import run_and_write

    results = run_and_write(read_study(study), out)
    _print(results)
    click.echo(
        f"\nWrote {out / 'results.json'} and {out / 'report.html'}, with its tables and figures"
    )
    _judge(results, strict)


@main.command()
@_question
@_json
def identify(as_json: bool, **options: Any) -> None:
    """Say whether and how the graph identifies an effect."""
    from causalgraph.study import read_estimand

    estimand = read_estimand(Path(), _given(options))
    click.echo(json.dumps(estimand.to_dict(), indent=2) if as_json else estimand.explain())


@main.command()
@_question
@_data
@click.option("-m", "--method", metavar="NAME", help="Such as weighting or matching.")
@click.option("--target", metavar="NAME", help="Whom the effect is about: ate, att, atc or ato.")
@click.option(
    "--scale", type=click.Choice(["difference", "ratio", "odds_ratio", "rmst", "hazard_ratio"])
)
@click.option("--treated", metavar="LEVEL", help="The treated level, if it is not plain.")
@click.option("--control", metavar="LEVEL", help="The level that it is compared with.")
@click.option("--event", metavar="LEVEL", help="The outcome's level that counts as the event.")
@click.option("--duration", metavar="COLUMN", help="Follow-up time, for the time to an event.")
@click.option("--horizon", type=float, help="The time by which the risk is taken.")
@click.option("--censored", metavar="LEVEL", help="The outcome's level for still at risk.")
@_repeatable("--categorical", "COLUMN", "Holds codes.")
@_repeatable("--amounts", "COLUMN", "Holds amounts.")
@_repeatable("--missing-code missing_codes", "COLUMN=CODE", "Is missing, as in age=-9.", _by_column)
@_repeatable("--fill", "COLUMN=VALUE", "What a blank stands for, such as pregnancies=0.", _fills)
@_repeatable("--where", "CRITERION", "Eligible rows, such as sex=female or 'age>=40'.", _criteria)
@click.option("--missing", type=click.Choice(["error", "drop", "weight", "impute"]))
@click.option("--imputations", type=int, help="With --missing impute. Default: 20.")
@click.option("--weights", metavar="COLUMN", help="Sampling weights.")
@click.option("--cluster", multiple=True, metavar="COLUMN", help="Cluster labels. Up to twice.")
@click.option("--survey-strata", metavar="COLUMN", help="Strata, in which clusters are nested.")
@_repeatable("--by", "COLUMN", "Also give the effect within each level.", _lone)
@click.option("--level", type=float, help="Of the interval. Default: 0.95.")
@click.option("--seed", type=int, help="Default: 0.")
@click.option("--check", is_flag=True, help="Run the default checks too, as --strict does.")
@_strict
@_json
def estimate(check: bool, strict: bool, as_json: bool, **options: Any) -> None:
    """Estimate one effect, without a study file."""
    from causalgraph.study.file import plan_study
    from causalgraph.study.running import run_study, to_json

    settings = _given(options) | {"checks": check or strict, "sensitivity": False}
    results = run_study(plan_study(settings, Path()))
    if as_json:
        click.echo(to_json(results.effects()[0]), nl=False)
    else:
        _print(results)
    _judge(results, strict)


@main.command()
@_question
@_data
@click.option("-o", "--out", type=_PATH, default="study.toml", help="Default: study.toml.")
def init(out: Path, **options: Any) -> None:
    """Write a commented study file. It never overwrites one."""
    from causalgraph.study.file import write_template

    to_decide = write_template(out, _given(options))
    click.echo("\n".join([f"Wrote {out}", *to_decide, f"Run it with: causalgraph run {out}"]))


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, as a study file would hold them."""
    settings = {key: value for key, value in options.items() if value not in (None, ())}
    data = {key: settings.pop(key) for key in _OF_DATA if key in settings}
    return settings | {"data": data} if data else settings


def _print(results: Results) -> None:
    for summary in dict.fromkeys(plan.estimand.summary() for plan in results.study.plans):
        click.echo(summary)
    if results.dose_response is not None:
        click.echo(f"\n{results.dose_response!r}")
    for finding in results.findings:
        click.echo(f"\n{finding.name}\n{finding.effect!r}")
        if finding.p_adjusted is not None:
            click.echo(f"  Adjusted for the number of outcomes (Holm), {p_is(finding.p_adjusted)}.")
        if (verdicts := finding.verdicts) is not None:
            click.echo(f"  {verdicts.summary()}")
            for name in verdicts.having("failed"):
                click.echo(f"  Failed: {name}: {verdicts[name].message}")
        for each in filter(None, [finding.heterogeneity, finding.policy]):
            click.echo(f"\n{each!r}")


def _judge(results: Results, strict: bool) -> None:
    if strict and not results.passed:
        click.echo("A check failed.", err=True)
        sys.exit(CHECK_FAILED)
