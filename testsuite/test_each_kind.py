"""The visit of test_every_node.py, to what is free of one node of each kind."""

import pytest

from . import test_every_node as every_node

pytestmark = pytest.mark.smoke

cards, orphans = every_node.cards, every_node.orphans
test_node_of_each_kind_gives_out_its_devices = (
    every_node.test_every_device_of_every_node_is_given_out_and_shown
)
test_node_of_each_kind_gives_out_its_shares = every_node.test_every_node_gives_out_its_shares
