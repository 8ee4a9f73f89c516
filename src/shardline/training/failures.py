"""TensorFlow's errors while training, in the user's terms."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from shardline.errors import LastingError, ShardlineError, repair_advice


@contextlib.contextmanager
def explaining_errors(root: str) -> Iterator[None]:
    """Turns TensorFlow's errors about memory and about the shards into ours."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise LastingError(
            "Training ran out of memory. Lower train.batch_size or data.image_size."
        ) from error
    except tf.errors.UnknownError as error:  # From the Python that reads s3:// for the feed.
        if cause := re.search(r"\[Errno \d+\] (.*)", error.message):
            raise ShardlineError(f"The shards could not be read: {cause[1]}") from error
        raise
    except (tf.errors.DataLossError, tf.errors.FailedPreconditionError) as error:
        if (
            isinstance(error, tf.errors.FailedPreconditionError)
            and "expected to contain" not in error.message
        ):
            raise
        raise ShardlineError(
            "The shards hold fewer whole records than the manifest promises.\n"
            + repair_advice(root)
        ) from error
