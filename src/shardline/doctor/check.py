"""One thing that was looked at."""

from typing import Literal

from shardline.records.base import Record


class Check(Record):
    """`fix` is for a failure; for what is unchecked, it says how to find out."""

    name: str
    status: Literal["ok", "failed", "unchecked"]
    detail: str
    fix: str = ""


class Diagnosis(Record):
    """It is `ok` if nothing failed, though some things may be unchecked."""

    ok: bool
    checks: list[Check]


def ok(name: str, detail: str) -> Check:
    """It is as it should be."""
    return Check(name=name, status="ok", detail=detail)


def failed(name: str, detail: str, fix: str) -> Check:
    """A run would fail on it."""
    return Check(name=name, status="failed", detail=detail, fix=fix)


def unchecked(name: str, detail: str, fix: str = "") -> Check:
    """It cannot be told from here."""
    return Check(name=name, status="unchecked", detail=detail, fix=fix)
