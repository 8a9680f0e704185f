"""Chained equations beside R's mice and miceFast: CPU time, and the pooled Cox model of the Mayo trial.

The synthetic frame has 20 columns, of which 6 numeric, 3 binary, 2 nominal and 1 ordered lose 20% of their values at
random. The real data are mice's `boys` and survival's `pbc`, which are read from R.
"""

import argparse

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import optimize, special

import epiknot as ek

from ..measure import has_r, measure_seconds, print_table, run_r

MICE = """
data[] <- lapply(data, function(column) if (is.character(column)) factor(column, exclude=c("", NA)) else column)
data$ordered <- as.ordered(data$ordered)
loadNamespace("mice")
result <- cpu(mice::mice(data, m=5, maxit=5, seed=1, printFlag=FALSE))
"""
MICE_BOYS = """
boys <- mice::boys
result <- list(data=as.list(boys), seconds=cpu(mice::mice(boys, m=5, maxit=5, seed=1, printFlag=FALSE)))
"""
# miceFast imputes one column, so the chain is written here.
MICE_FAST = """
data[] <- lapply(data, function(column) if (is.character(column)) factor(column, exclude=c("", NA)) else column)
frame <- cbind(data.matrix(data), 1)
is_missing <- is.na(frame)
targets <- which(colSums(is_missing) > 0)
loadNamespace("miceFast")
result <- cpu(for (chain in 1:5) {
  completed <- frame
  for (j in targets) completed[is_missing[, j], j] <- sample(na.omit(frame[, j]), sum(is_missing[, j]), TRUE)
  for (iteration in 1:5) for (j in targets) {
    completed[is_missing[, j], j] <- NA
    completed[, j] <- miceFast::fill_NA_N(completed, "pmm", j, seq_len(ncol(frame))[-j], k=5)
  }
})
"""
PBC_DATA_SET_COUNT = 40
PBC_TERMS = "age + edema + log(bili) + log(albumin) + log(protime) + log(copper) + log(ast) + ascites + stage"
MICE_PBC = f"""
library(survival)
data <- transform(pbc, dead=as.integer(status == 2), id=NULL, status=NULL)
frame <- transform(data, hazard=mice::nelsonaalen(data, time, dead), time=NULL, stage=ordered(stage))
for (name in c("trt", "ascites", "hepato", "spiders")) frame[[name]] <- factor(frame[[name]])
imputed <- mice::mice(frame, m={PBC_DATA_SET_COUNT}, maxit=5, seed=1, printFlag=FALSE)
fits <- lapply(mice::complete(imputed, "all"), function(completed) coxph(
  Surv(data$time, dead) ~ {PBC_TERMS}, transform(completed, stage=as.integer(stage)), ties="breslow"))
result <- list(data=as.list(data), estimates=t(sapply(fits, coef)), se=summary(mice::pool(fits))$std.error)
"""


def generate_frame(row_count, seed=1):
    rng = np.random.default_rng(seed)
    latent = np.sqrt(0.3) * rng.normal(size=row_count) + np.sqrt(0.7) * rng.normal(size=(19, row_count))

    def draw_category(values, level_count):
        utilities = values[:, None] * np.linspace(-0.8, 0.8, level_count)
        return np.array(list("abcde"))[(utilities + rng.gumbel(size=utilities.shape)).argmax(axis=1)]

    complete = {f"x{index}": latent[index] for index in range(4)} | {
        "sex": np.where(latent[4] > 0, "m", "f"),
        "treated": np.where(latent[5] > 0.5, "yes", "no"),
        "site": draw_category(latent[6], 5),
        "y": 0.5 * (latent[0] + latent[7] + (latent[13] > 0)) + rng.normal(size=row_count),
    }
    incomplete = {
        "score": latent[7],
        "pressure": 130 + 15 * latent[8],
        "bmi": 27 + 4 * latent[9],
        "skewed": np.exp(0.6 * latent[10]),
        "visits": rng.poisson(np.exp(0.7 + 0.5 * latent[11])),
        "zero_inflated": np.where(latent[12] > -0.3, np.exp(5 + latent[12]), 0.0),
        "common": np.where(latent[13] > 0, "yes", "no"),
        "uncommon": np.where(latent[14] > 0.7, "yes", "no"),
        "rare": np.where(latent[15] > 1.3, "yes", "no"),
        "three_levels": draw_category(latent[16], 3),
        "five_levels": draw_category(latent[17], 5),
        "ordered": pd.Categorical.from_codes(np.digitize(latent[18], [-0.8, 0.1, 1]), list("abcd"), True),
    }
    predictor = 0.5 * complete["x0"] + 0.4 * complete["y"]
    intercept = optimize.brentq(lambda value: special.expit(value + predictor).mean() - 0.2, -9, 9)
    is_missing = rng.random((row_count, len(incomplete))) < special.expit(intercept + predictor)[:, None]
    return pd.DataFrame(complete).join(pd.DataFrame(incomplete).mask(is_missing))


def compare_times(job, frame, peer, peer_seconds, target="", **options):
    seconds, _ = measure_seconds(
        lambda: ek.impute_chained(frame, m=5, iterations=5, rng=1, **options), repeat=3
    )
    row = {"job": job, "peer": peer, "epiknot s": seconds, "peer s": float(peer_seconds)}
    return row | {"ratio": peer_seconds / seconds, "target": target}


def compare_speed(skip_slow):
    rows, large = [], generate_frame(20_000)
    if has_r("mice"):
        result = run_r(MICE_BOYS)
        boys = pd.DataFrame(result["data"])
        boys = boys.astype(dict.fromkeys(["gen", "phb"], pd.CategoricalDtype(ordered=True)))
        rows.append(compare_times("boys", boys, "mice", result["seconds"], 100))
        small = generate_frame(2000)
        rows.append(compare_times("2,000 rows", small, "mice", run_r(MICE, data=small)))
        if not skip_slow:
            rows.append(compare_times("20,000 rows", large, "mice", run_r(MICE, data=large), 200))
    if has_r("miceFast"):
        seconds = run_r(MICE_FAST, data=large)
        rows.append(compare_times("20,000 rows, pmm", large, "miceFast", seconds, 8, methods="pmm"))
    return rows


def fit_cox(frame):
    terms = PBC_TERMS.split(" + ")
    design = pd.DataFrame({term: frame.astype({"stage": float}).eval(term) for term in terms})
    return sm.PHReg(frame.time, design, frame.dead).fit()


def compare_pbc():
    """Return both pooled Cox models, with their difference and its Monte Carlo error in mice's standard errors."""
    result = run_r(MICE_PBC)
    frame = pd.DataFrame(result["data"]).astype({"stage": pd.CategoricalDtype(ordered=True)})
    imputed = ek.impute_chained(frame, m=PBC_DATA_SET_COUNT, survival="Surv(time, dead)", rng=1)
    fits = [fit_cox(completed) for completed in imputed]
    table, peer_estimates = ek.pool(fits).tidy(), np.array(result["estimates"])
    variances = np.var([fit.params for fit in fits], axis=0, ddof=1) + peer_estimates.var(axis=0, ddof=1)
    differences = (table.estimate - peer_estimates.mean(axis=0)) / result["se"]
    errors = np.sqrt(variances / PBC_DATA_SET_COUNT) / result["se"]
    columns = {"term": table.term, "estimate": table.estimate, "mice": peer_estimates.mean(axis=0)}
    columns |= {"SE": table.se, "mice's SE": result["se"]}
    columns["difference in SEs"] = [f"{a:.2f} ± {b:.2f}" for a, b in zip(differences, errors, strict=True)]
    return pd.DataFrame(columns).to_dict("records")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-slow", action="store_true")
    print_table(compare_speed(parser.parse_known_args()[0].skip_slow))
    if has_r("mice"):
        print_table(compare_pbc())


if __name__ == "__main__":
    main()
