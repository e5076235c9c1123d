"""Reads a folder that the `datasets` library wrote with `save_to_disk`."""

from collections.abc import Iterator
from pathlib import Path

from specalign.data.readers.records import Record, columnar_records
from specalign.data.settings import DataSource
from specalign.utils.errors import UserError, first_line, require


def is_saved_dataset(folder: Path) -> bool:
    has_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_one_split or (folder / "dataset_dict.json").is_file()


def saved_dataset_records(folder: Path, source: DataSource) -> Iterator[Record]:
    """Yields the rows of the data set, or of its split `source.split` if it has splits."""
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder))
        if isinstance(dataset, datasets.DatasetDict):
            require(
                source.split in dataset,
                f"{folder} has the splits {', '.join(map(str, dataset))}. Name one with {source.section}.split.",
            )
            dataset = dataset[source.split]
        # It may have been saved with a format that gives tensors, or that hides columns.
        yield from columnar_records(dataset.with_format(None))
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the library passes on the errors of Arrow, JSON and the file system
        raise UserError(f"The saved data set in {folder} cannot be read: {first_line(error)}") from error
