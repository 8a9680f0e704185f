"""The ``epiknot`` command."""

import click

from epiknot.cli.demo import demo
from epiknot.cli.trend import trend


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="epiknot")
def main() -> None:
    """Trend regression, multiple imputation and joint models for epidemiologists."""


main.add_command(demo)
main.add_command(trend)
