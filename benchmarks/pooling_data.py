"""A stand-in for a fit that was sampled."""

import pandas as pd


class Sampled:
    def __init__(self, draws, df_residual=None):
        self.draws, self.df_residual = draws, df_residual
        figures = {
            "estimate": draws.mean(axis=0),
            "se": draws.std(axis=0),
            "ess": float(len(draws)),
            "rhat": 1.0,
        }
        self.table = pd.DataFrame({"term": range(draws.shape[1])} | figures)

    def tidy(self):
        return self.table

    def coefficient_draws(self):
        return self.draws
