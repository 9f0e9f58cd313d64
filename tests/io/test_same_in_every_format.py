"""A random table gives one result, whether it is a frame, a stream or a file of any format."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars
import pyarrow
import pyreadstat
import pytest

import causalgraph as cg
from causalgraph.data import stores

ROWS = 400
START = pd.Timestamp("2020-03-01")


def levels(*names, slip=None):
    def column(rng):
        cells = pd.Series(np.array(names)[rng.integers(len(names), size=ROWS)])
        return cells.mask(cells.index < 5, slip(cells)) if slip else cells

    return column


KINDS = {
    "normal": lambda rng: rng.normal(size=ROWS) * 10.0 ** rng.integers(-3, 7),
    "rounded": lambda rng: rng.normal(50, 9, ROWS).round(rng.integers(4)),
    "count": lambda rng: rng.poisson(3, ROWS),
    "flag": lambda rng: rng.random(ROWS) < 0.4,
    "gappy": lambda rng: np.where(rng.random(ROWS) < 0.05, np.nan, rng.normal(size=ROWS)),
    "words": levels("São Paulo", "a, b", 'say "no"', "None"),
    "genotype": levels("AA", "Aa", "aa"),
    "cased": levels("North", "north", "South"),
    "slips": levels("North", "South", slip=lambda cells: cells.str.upper()),
    "blanks": levels("low", "high", slip=lambda _: "N/A"),
    "country": levels("FR", "NA", "DE"),
    "padded": levels("01", "02", "07", "10"),
    "money": lambda rng: [f"${value:,.2f}" for value in rng.lognormal(7, 0.5, ROWS)],
    "date": lambda rng: START + pd.to_timedelta(rng.integers(900, size=ROWS), "D"),
    "typeday": lambda rng: KINDS["date"](rng).strftime("%d/%m/%Y"),
}
CODINGS = [(0, 1), (1, 2), ("no", "Yes"), ("Control", "Treated"), (False, True)]


def random_table(seed):
    rng = np.random.default_rng(seed)
    names = [list(KINDS)[(3 * seed + at) % len(KINDS)] for at in range(3)]
    names = list(dict.fromkeys([*names, *rng.choice(list(KINDS), 2).tolist()]))
    table = pd.DataFrame({name: KINDS[name](rng) for name in names})
    cause = sum(pd.factorize(table[name], sort=True)[0] / table[name].nunique() for name in names)
    treated = (rng.random(ROWS) < 0.3 + 0.4 * cause / len(names)).astype(int)
    coding = np.array(CODINGS[seed % len(CODINGS)])
    return names, table.assign(t=coding[treated], y=treated + cause + rng.normal(size=ROWS))


def numeric_flags(table):
    return table.astype(dict.fromkeys(table.select_dtypes(bool), int))


WRITERS = {
    "a.csv": lambda table, path: table.to_csv(path, index=False),
    "b.csv": lambda table, path: table.to_csv(path, sep=";", decimal=",", encoding="cp1252"),
    "c.txt": lambda table, path: table.to_csv(path, sep="\t", encoding="utf-16", na_rep="NA"),
    "d.csv.gz": lambda table, path: table.to_csv(path, lineterminator="\r\n"),
    "e.txt": lambda table, path: table.to_csv(path, sep=" ", index_label=False, na_rep="."),
    "f.xlsx": lambda table, path: table.to_excel(path, startrow=2),
    "g.parquet": lambda table, path: table.to_parquet(path),
    "folder": lambda table, path: table.to_parquet(path, partition_cols=["t"]),
    "h.dta": lambda table, path: table.to_stata(path, version=118),
    "i.sav": lambda table, path: pyreadstat.write_sav(numeric_flags(table), path),
    "j.xpt": lambda table, path: pyreadstat.write_xport(numeric_flags(table), path),
}


@pytest.mark.parametrize("seed", range(10))
def test_a_random_table(seed, tmp_path, monkeypatch):
    names, table = random_table(seed)
    estimand = cg.identify(cg.Graph(f"{{{' '.join(names)}}} -> {{t y}}; t -> y"), "t", "y")

    def result(data):
        effect = cg.estimate(estimand, data, cg.Regression(cg.Linear()), missing="drop")
        return effect.value, effect.se, effect.n

    expected = pytest.approx(result(table), rel=1e-7)
    for name, write in WRITERS.items():
        write(table, tmp_path / name)
        assert result(tmp_path / name) == expected, name
    monkeypatch.setattr(stores, "MOST_LOADED_ROWS", 10)
    others = polars.from_pandas(table), pyarrow.table(table), dd.from_pandas(table, npartitions=3)
    for data in (*others, table.astype(object), table.convert_dtypes(), tmp_path / "folder"):
        assert result(data) == expected, type(data)
