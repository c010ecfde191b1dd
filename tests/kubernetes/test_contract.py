"""What every provider must do alike, on pods."""

import pytest

from tests.cluster import test_contract as contract

pytestmark = pytest.mark.usefixtures("on_volume")


def test_nodes_come_change_and_go_under_a_running_job():
    contract.test_nodes_come_change_and_go_under_a_running_job("kubernetes")


def test_any_bytes_cross_the_link_and_a_new_controller_adopts_the_nodes():
    contract.test_any_bytes_cross_the_link_and_a_new_controller_adopts_the_nodes("kubernetes")


def test_a_shell_runs_in_the_ranks_folder_and_environment(capfd):
    contract.test_a_shell_runs_in_the_ranks_folder_and_environment("kubernetes", capfd)
