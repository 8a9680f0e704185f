"""Detection of the header row, and of the worksheet that contains the table."""

from collections import Counter
from collections.abc import Sequence

from epiknot.errors import DataError
from epiknot.readers.column_parsing import fold_name
from epiknot.readers.sheet import TOP_ROWS, Sheet


def find_header(sheets: Sequence[Sheet], requested_names: Sequence[str]) -> Sheet:
    """Split off the row with the most ``requested_names`` as the header; if none has any, the first full row."""
    names = set(map(fold_name, requested_names))
    candidates = []
    for sheet in sheets:
        if sheet.header is not None:
            return sheet
        lines = sheet.get_rows(slice(TOP_ROWS))
        match_counts = [len(names.intersection(map(fold_name, line))) if names else 0 for line in lines]
        # The first cell of a header is often blank, above the names of the rows.
        filled_counts = [1 + sum(map(bool, line[1:])) for line in lines]
        modal_count = Counter([count for count in filled_counts if count > 1] or [1]).most_common(1)[0][0]
        ranks = [
            (match_count, min(count, modal_count), any(line))
            for match_count, count, line in zip(match_counts, filled_counts, lines, strict=True)
        ]
        candidates.append((max(match_counts, default=0), sheet, ranks.index(max(ranks)) if ranks else 0))
    max_matches = max(match_count for match_count, _, _ in candidates)
    best = [(sheet, index) for match_count, sheet, index in candidates if match_count == max_matches]
    if len(best) > 1:
        titles = ", ".join(repr(sheet.name) for sheet, _ in best)
        raise DataError(f"The table could be in any of the sheets {titles}. Choose one with sheet=.")
    return best[0][0].split_header(best[0][1])
