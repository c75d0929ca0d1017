from pathlib import Path

import pytest


def test_files_folders_and_globs_can_be_saved_under_another_name(run, store):
    Path("out/deep").mkdir(parents=True)
    Path("out/deep/a.txt").write_text("a")
    run.path("own.txt").write_text("own")
    run.save("out/deep/a.txt", name="one/b.txt")
    run.save("out", name="two")
    run.save("out/*/*.txt", name="three")
    run.save(run.path("own.txt"), name="four")
    assert store.run("r").files() == ["four", "one/b.txt", "three/deep/a.txt", "two/deep/a.txt"]
    store.run("r").export_file("one/b.txt", "back")
    assert Path("back").read_text() == "a"


@pytest.mark.parametrize("name", ["", ".", "/a", "../a", "a\\..\\..\\b", "C:a", "a\0"])
def test_a_name_that_is_no_relative_path_is_refused(run, name):
    Path("a").write_text("a")
    with pytest.raises(ValueError, match="relative path"):
        run.save("a", name=name)
