"""Building the inputs of a run's exported XGBoost model."""

from typing import Any

import polars as pl

from skerry.data.table import ROW_COLUMN
from skerry.errors import SkerryError
from skerry.pipeline.run import Run
from skerry.tasks.tables.dataset import TabularDataset
from skerry.tasks.tables.records import TabularPreprocessor
from skerry.tasks.tables.row_order import index_rows_by_position


def xgboost_inputs(run: Run, source: Any) -> pl.DataFrame:
    """Return the inputs of a tabular run's xgboost.json, in the row order of `run.predict(source)`.

    Missing values are NaN, and categories are their codes.
    """
    if run.job.task not in ("regress", "classify"):
        raise SkerryError("Only runs of regress and classify have a table of inputs.")
    preprocessor = run.predictor.pipeline.preprocessor
    assert isinstance(preprocessor, TabularPreprocessor)
    names = [column.name for column in preprocessor.columns]
    frames = []
    for table in map(index_rows_by_position, run.predictor.read_tables(source).values()):
        examples = TabularDataset(run.job, table).build_inference_examples(preprocessor)
        inputs = pl.DataFrame(examples.get_raw_inputs(), names, orient="row")
        frames.append(inputs.with_columns(examples.frame[ROW_COLUMN]))
    return pl.concat(frames).sort(ROW_COLUMN, maintain_order=True).drop(ROW_COLUMN)
