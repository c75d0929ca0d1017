import pytest

from tests.durability.storm import Storm


@pytest.mark.parametrize("kills", [8, pytest.param(60, marks=pytest.mark.slow)])
def test_a_storm_of_kills_loses_nothing_and_leaves_nothing_behind(tmp_path, kills):
    storm = Storm(tmp_path, seed=kills)
    storm.rage(kills, seconds=600)
    storm.calm()
    assert storm.counts["log() calls found once each"] >= 40
