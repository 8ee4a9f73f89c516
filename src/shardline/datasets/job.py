"""The interface of a job: numbered tasks that this machine or a Beam runner can run."""

from typing import ClassVar, Protocol, Self


class Job(Protocol):
    """Each task reads what it needs from files, so that only its number travels."""

    kind: ClassVar[str]

    @property
    def root(self) -> str:
        """Where it writes."""

    @property
    def folder(self) -> str:
        """Of this attempt, relative to that."""

    @property
    def places(self) -> tuple[str, ...]:
        """The folders that its workers must reach."""

    @property
    def tasks(self) -> int:
        """How many there are."""

    @property
    def images(self) -> int:
        """In all of them."""

    @property
    def most_threads(self) -> int:
        """That one process can keep busy. A machine with more cores runs several processes."""

    def with_threads(self, threads: int) -> Self:
        """For each task."""

    def run(self, task: int) -> None:
        """Does one task. Doing it twice is harmless."""
