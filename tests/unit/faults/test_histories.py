"""Random histories of a node. Set HISTORIES for a longer search, with a new seed."""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from dra_driver.models import prepared
from dra_driver.node_state.records import RecordStore
from tests.rig.faults.model.histories import NodeHistory

SEARCH = settings(
    max_examples=int(os.environ.get("HISTORIES", 150)),
    derandomize="HISTORIES" not in os.environ,
    stateful_step_count=30,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


def test_no_history_harms_a_workload_or_leaves_anything_behind():
    run_state_machine_as_test(NodeHistory, settings=SEARCH)


class StoreWithoutIntent(RecordStore):
    def save(self, record):
        if record.phase is prepared.Phase.PREPARING:
            self._records[record.ref.uid] = record
        else:
            super().save(record)


class HistoryWithoutIntent(NodeHistory):
    store_type = StoreWithoutIntent


def test_the_search_finds_a_leak_when_the_intent_is_not_recorded():
    first_failure = settings(SEARCH, phases=[Phase.generate], max_examples=2000)

    with pytest.raises(AssertionError, match="left behind"):
        run_state_machine_as_test(HistoryWithoutIntent, settings=first_failure)
