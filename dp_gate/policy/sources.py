"""The places that a training set can be built from."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dp_gate.policy.fields import Columns, Setting, Table, Text


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("is not a text encoding, such as cp1251 or shift_jis") from None
    return name


class _Source(Table):
    may_be_empty: bool = False
    expiry: Literal["deleted", "excluded"] = "deleted"
    # For a source that names the dataset's columns in its own way.
    id_columns: Columns | None = None
    time_column: Text | None = None


class FilesSource(_Source):
    """A CSV or Parquet file or folder, local or at an fsspec URL."""

    kind: Literal["files"]
    path: Setting
    # For CSV that is neither Unicode nor Windows-1252, such as "cp1251" or "shift_jis".
    encoding: Annotated[Text, AfterValidator(_encoding)] | None = None


class SqlSource(_Source):
    """A table, view or query in a database that SQLAlchemy reaches."""

    kind: Literal["sql"]
    url: Setting
    table: Text | None = None
    query: Text | None = None

    @model_validator(mode="after")
    def _one_of_table_and_query(self) -> Self:
        if (self.table is None) == (self.query is None):
            raise ValueError("needs either table or query")
        return self


class PythonSource(_Source):
    """A function, named as ``module:function``, that returns or yields tables."""

    kind: Literal["python"]
    function: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]


Source = Annotated[FilesSource | SqlSource | PythonSource, Field(discriminator="kind")]
