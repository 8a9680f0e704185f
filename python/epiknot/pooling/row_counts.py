"""How many rows the pooled analyses used and left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from epiknot.pooling.estimates import PoolingInput

_EXCLUDED_REASON = "the analysis dropped or aggregated rows before fitting"


@dataclass(frozen=True)
class RowCounts:
    """For each data set, the rows fitted and the rows that the fit left out; and the rows of a completed frame."""

    fitted: Sequence[int | None]
    omitted: Sequence[Mapping[str, int]]
    frame_row_count: int | None

    @classmethod
    def from_inputs(cls, fits: Sequence[PoolingInput], frame_row_count: int | None = None) -> Self:
        """Return the counts of ``fits``."""
        return cls([fit.row_count for fit in fits], [fit.omitted for fit in fits], frame_row_count)

    def count_omitted(self) -> dict[str, list[int]]:
        """Return each data set's count by reason, with the rows that never reached the model."""
        reasons = dict.fromkeys(reason for omitted in self.omitted for reason in omitted)
        counts = {reason: [omitted.get(reason, 0) for omitted in self.omitted] for reason in reasons}
        if self.frame_row_count is not None:
            counts[_EXCLUDED_REASON] = [
                0 if fitted is None else max(self.frame_row_count - fitted - sum(omitted.values()), 0)
                for fitted, omitted in zip(self.fitted, self.omitted, strict=True)
            ]
        return {reason: values for reason, values in counts.items() if any(values)}

    def get_summary_fields(self) -> dict[str, str]:
        """Return the summary field for the rows fitted, if every fit reports them."""
        counts = [count for count in self.fitted if count is not None]
        return {"Rows fitted": _format_range(counts)} if len(counts) == len(self.fitted) else {}

    def get_notes(self) -> list[str]:
        """Return a summary's note on the rows left out, if any were."""
        reasons = [
            f"{_format_range(counts)} where {reason}" for reason, counts in self.count_omitted().items()
        ]
        return [f"Rows left out: {'; '.join(reasons)}."] if reasons else []


def _format_range(counts: Sequence[int]) -> str:
    return f"{min(counts):,}" if min(counts) == max(counts) else f"{min(counts):,} to {max(counts):,}"
