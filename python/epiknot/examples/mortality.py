"""When did death rates of young adults in the United States stop falling?"""

from pathlib import Path

import epiknot as ek
from epiknot.summary import Summary


def run(out: Path, *, short: bool = True) -> None:
    """Print the tables and save the figures in ``out``."""
    rates = ek.datasets.us_mortality().query("year < 2020")
    men = rates.query("sex == 'male' and age == '15-24'")

    fit = ek.joinpoint("rate ~ year", men)
    print(
        "US deaths per 100,000 men aged 15-24, from the life tables of the National Center for Health Statistics"
    )
    print(fit, end="\n\n")
    fit.plot().savefig(out / "mortality_young_men.png", dpi=150)

    ages = ["15-24", "25-34", "35-44"] if short else rates.age.unique()
    fits = ek.joinpoint("rate ~ year", rates[rates.age.isin(ages)], by=["age", "sex"])
    print(Summary("By age and sex", tables={"Average change over the last ten years": fits.aapc(last=10)}))
    fits.plot(overlay="sex").savefig(out / "mortality_by_age.png", dpi=150)
