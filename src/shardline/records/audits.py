"""The records of an audit: which labels and images deserve a second look."""

from shardline.records.base import Record, RootPath


class CurvePoint(Record):
    """How a linear probe that learnt from so many images did on others."""

    images: int
    score: float
    margin: float
    """Two standard errors of the change from the point before."""


class AuditSummary(Record):
    """In counts."""

    images: int
    likely_wrong: int
    outlier_count: int
    copy_count: int
    learning_curve: list[CurvePoint]
    """Only for a frozen backbone. Other features have learnt from all the images already."""


class Suspect(Record):
    """An image for which the other images suggest another label."""

    path: str
    label: str
    suggested: str
    score: float
    """From 0 to 1; the higher, the likelier that the label is wrong."""
    likely: bool
    split: str


class Outlier(Record):
    """An image unlike the others."""

    path: str
    label: str
    score: float
    """Robust standard deviations beyond the usual distance."""
    split: str


class Copy(Record):
    """A held-out image that is a crop, a mirror image or a copy of one in another split."""

    path: str
    split: str
    original: str
    original_split: str


class AuditResult(AuditSummary):
    """Each list has the likeliest first, and is cut off at 10,000. The table has every image."""

    model: str
    dataset: str
    suspects: list[Suspect]
    outliers: list[Outlier]
    copies: list[Copy]
    report: RootPath
    table: RootPath
