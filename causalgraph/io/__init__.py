"""Tables in files, as people have them: delimited text, workbooks, Parquet, Stata and SPSS."""

from .file import File
from .parquet import is_parquet, parquet_files
from .table import column_names, read_table

__all__ = ["File", "column_names", "is_parquet", "parquet_files", "read_table"]
