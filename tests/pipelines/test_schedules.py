from datetime import UTC, datetime

import pytest
from google.api_core import exceptions
from google.protobuf import json_format

from shardline import InputError
from shardline.pipelines import scheduling
from shardline.pipelines.request import Request
from shardline.pipelines.vertex import jobs
from shardline.settings import parsing
from tests.fakes import vertex_rules as rules
from tests.helpers import CLOUD, cli, cli_json, flags


def apply(settings=(), expression="0 2 * * *"):
    checked = parsing.build(CLOUD, dict(settings))
    wanted = jobs.describe_schedule(
        Request("gs://bucket/photos", "gs://bucket/root", checked), expression, "UTC"
    )
    return jobs.Schedules(checked.vertex).apply(wanted)


def spec_of_only(vertex):
    (schedule,) = vertex.schedules.values()
    return json_format.MessageToDict(
        schedule.create_pipeline_job_request.pipeline_job.pipeline_spec
    )


def epochs(vertex):
    return spec_of_only(vertex)["root"]["inputDefinitions"]["parameters"]["epochs"]["defaultValue"]


@pytest.mark.slow
def test_the_commands_from_apply_to_delete(vertex):
    def schedule(*arguments):
        return cli_json("schedule", *arguments, *flags(CLOUD))

    arguments = [
        "apply",
        "gs://bucket/photos",
        "--root",
        "gs://bucket/root",
        "--cron",
        "30 2 * * *",
        "--timezone",
        "Asia/Tokyo",
    ]
    created = schedule(*arguments)
    assert [time[11:] for time in created["next_runs"]] == ["02:30:00+09:00"] * 3
    assert created["action"] == "created"
    assert schedule(*arguments)["action"] == "unchanged"
    (stored,) = vertex.schedules.values()
    assert stored.cron == "TZ=Asia/Tokyo 30 2 * * *"
    assert stored.max_concurrent_active_run_count == 1
    assert not any(
        task.get("cachingOptions") for task in rules.tasks(spec_of_only(vertex)).values()
    )

    assert schedule("pause")["state"] == "paused"
    assert "paused" in cli("schedule", "list", *flags(CLOUD)).stdout
    assert schedule("resume")["state"] == "active"
    assert schedule("delete")["state"] == "deleted"
    assert vertex.schedules == {}


def test_applied_twice_and_then_with_a_new_spec_there_is_one_active_schedule_with_that_spec(vertex):
    actions = [apply({"train.epochs": count}).action for count in (3, 3, 5)]
    assert actions == ["created", "unchanged", "replaced"]
    assert epochs(vertex) == 5
    result = apply({"train.epochs": 5}, "0 3 * * *")
    assert result.action == "replaced"
    assert result.state == "active"
    assert len(vertex.schedules) == 1


@pytest.mark.parametrize(("method", "fault"), [("POST", 403), ("DELETE", 403)])
def test_a_failed_apply_leaves_the_old_schedule_and_only_that(vertex, method, fault):
    apply({"train.epochs": 3})
    vertex.fail(method, "schedules", fault)
    with pytest.raises(exceptions.Forbidden):
        apply({"train.epochs": 5})
    assert epochs(vertex) == 3


def test_a_lost_answer_makes_no_second_schedule_and_leftovers_are_cleared(vertex):
    vertex.fail("POST", "schedules", "lost")
    apply({"train.epochs": 3})
    (first,) = vertex.schedules.values()
    leftover = vertex.schedules["0"] = type(first).FromString(first.SerializeToString())
    leftover.name, leftover.create_time.seconds = first.name.rpartition("/")[0] + "/0", 0
    assert apply({"train.epochs": 3}).action == "unchanged"
    assert list(vertex.schedules.values()) == [first]


def test_a_paused_schedule_stays_paused_and_another_name_is_another_schedule(vertex):
    apply()
    api = jobs.Schedules(parsing.build(CLOUD).vertex)
    api.set_state("paused")
    apply({"train.epochs": 5})
    apply({"vertex.name": "other"})
    assert [(s.name, s.state) for s in api.every()] == [
        ("shardline", "paused"),
        ("other", "active"),
    ]


def test_next_runs_follow_the_zone_across_a_clock_change():
    times = scheduling.next_times(
        "0 4 * jul,mar *", "Europe/Paris", 2, datetime(2027, 3, 27, tzinfo=UTC)
    )
    assert times == ["2027-03-27T04:00:00+01:00", "2027-03-28T04:00:00+02:00"]


@pytest.mark.parametrize(
    ("expression", "zone", "message"),
    [
        ("0 25 * * *", "UTC", "hour"),
        ("0 0 2 * * *", "UTC", "expected minute"),
        ("0 2 L * *", "UTC", "expected minute"),
        ("0 2 31 2 *", "UTC", "day-of-month"),
        ("0 2 * * *", "Europe/Pariss", "such as Europe/Paris"),
    ],
)
def test_a_bad_cron_or_zone_is_refused_here(expression, zone, message):
    with pytest.raises(InputError, match=message):
        scheduling.next_times(expression, zone)
