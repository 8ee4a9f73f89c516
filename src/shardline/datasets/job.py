"""The interface of a job: numbered tasks that this machine or a Beam runner can run."""

from typing import ClassVar, Protocol, Self


class Job(Protocol):
    """A job of numbered tasks. Each reads its input from files, so only its number is sent."""

    kind: ClassVar[str]

    @property
    def root(self) -> str:
        """The root that the job writes to."""

    @property
    def folder(self) -> str:
        """The work folder of this attempt, relative to the root."""

    @property
    def places(self) -> tuple[str, ...]:
        """The folders that the job's workers must be able to access."""

    @property
    def tasks(self) -> int:
        """The number of tasks."""

    @property
    def images(self) -> int:
        """The number of images in all tasks together."""

    @property
    def most_threads(self) -> int:
        """The most threads that one process can keep busy. More cores get more processes."""

    def with_threads(self, threads: int) -> Self:
        """Returns a copy of the job that uses this many threads for each task."""

    def run(self, task: int) -> None:
        """Runs one task. Running it twice is harmless."""
