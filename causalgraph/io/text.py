"""Text cells: stray spaces, spellings of missing, and letter case."""

import pyarrow as pa
import pyarrow.compute as pc

NUMBER = r"^[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?$"

_MISSING = pa.array(["", ".", "#n/a", "#na", "#null!", "<na>", "n.a.", "n/a", "nan", "null"])
# Among words these can be real levels, such as a dose of "None" or a test result of "-".
_MISSING_AMONG_VALUES = pa.array(
    ["-", "--", "\N{EN DASH}", "\N{EM DASH}", "..", "?", "missing", "nat", "none"]
)
_FLAGS = pa.array(["yes", "no", "true", "false"])
_INVISIBLE = r"^[\pZ\s\x00\x{200b}\x{feff}]+|[\pZ\s\x00\x{200b}\x{feff}]+$"


def tidy_text(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The cells without stray spaces, in one Unicode form, and null where they spell missing.

    Whether `NA`, `None` or `-` is a level depends on which other cells occur, though not on how
    often. To treat batches alike, pass the distinct cells of all of them.

    >>> tidy_text(pa.array([" low", "None", "NA", "n/a"])).to_pylist()
    ['low', 'None', None, None]
    >>> tidy_text(pa.array(["FR", "NA"])).to_pylist()
    ['FR', 'NA']
    """
    cells = pc.cast(cells, pa.large_string())
    distinct = pc.unique(cells)
    levels = pc.replace_substring_regex(pc.utf8_normalize(distinct, "NFC"), _INVISIBLE, "")
    lower = pc.utf8_lower(levels)
    missing = pc.is_in(lower, _MISSING)
    na, doubtful = pc.equal(lower, "na"), pc.is_in(lower, _MISSING_AMONG_VALUES)
    others = levels.filter(pc.invert(pc.or_(missing, pc.or_(na, doubtful))))
    flags = share(pc.is_in(pc.utf8_lower(others), _FLAGS)) == 1
    if flags or share(matches(others, NUMBER + r"|^\d{4}-\d\d-\d\d")) > 0.5:
        missing = pc.or_(missing, doubtful)
    if flags or not _are_codes(others):
        missing = pc.or_(missing, na)
    tidy = pc.if_else(missing, None, levels).take(pc.index_in(cells, distinct))
    return tidy.combine_chunks() if isinstance(tidy, pa.ChunkedArray) else tidy


def merge_case(cells: pa.Array) -> pa.Array:
    """The cells with spellings that differ only in case or a final period made one, the commonest.

    Where case is all that tells any levels apart, as with genotypes, it is kept.

    >>> merge_case(pa.array(["Yes", "yes", "Yes", "no"])).to_pylist()
    ['Yes', 'Yes', 'Yes', 'no']
    """
    counts = pa.Table.from_struct_array(pc.value_counts(cells.drop_null()))
    levels = counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"]
    keys = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(levels, "NFKC")), ".")
    merged = pc.unique(keys)
    if len(merged) == len(levels) or (len(merged) == 1 and not share(pc.is_in(merged, _FLAGS))):
        return cells
    commonest = levels.take(pc.index_in(keys, keys))
    return commonest.take(pc.index_in(cells, levels)).combine_chunks()


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    """Whether each cell matches a regular expression; null where it is null."""
    return pc.match_substring_regex(cells, pattern)


def share(mask: pa.Array) -> float:
    """The share of true among the values that are not null, or 0 if there are none."""
    return float(pc.mean(mask).as_py() or 0)


def _are_codes(levels: pa.Array) -> bool:
    """Whether these are codes like FR or EMEA, among which NA is Namibia or North America."""
    return share(matches(levels, "^[A-Z]{2,5}$")) > 0.5 and share(matches(levels, "^[A-Z]{2}$")) > 0
