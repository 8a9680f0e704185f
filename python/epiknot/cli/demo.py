"""``epiknot demo``: the worked examples."""

from importlib import import_module
from pathlib import Path

import click

from epiknot.examples import NAMES


@click.command()
@click.argument("examples", nargs=-1, type=click.Choice(NAMES))
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="epiknot-demo",
    show_default=True,
    help="The directory for the figures.",
)
@click.option("--full", is_flag=True, help="Run each analysis at full size, not in its short form.")
def demo(examples: tuple[str, ...], out: Path, full: bool) -> None:
    """Run the worked examples: print their tables and save their figures."""
    import matplotlib
    import matplotlib.pyplot as plt

    matplotlib.use("Agg")
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name in examples or NAMES:
            example = import_module(f"epiknot.examples.{name}")
            click.secho(f"== {str(example.__doc__).splitlines()[0]}\n", bold=True)
            example.run(out, short=not full)
            plt.close("all")
            click.echo()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise click.ClickException(
            f"Cannot write to {out}: {error.strerror}. Choose another --out."
        ) from error
    click.echo(f"The figures are in {out}")
