"""Object storage, against a real S3 server."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import textwrap
import time
import traceback
from types import SimpleNamespace

import numpy as np
import pytest

import runstore
from runstore.errors import StorageError
from runstore.history.maintenance.garbage import Collected
from runstore.interchange.exports import live
from runstore.remote.backends import cache, s3
from runstore.remote.replicate import bucket_garbage
from tests.remote import test_format_upgrade
from tests.remote.backends import test_backend, test_open
from tests.remote.replicate import test_aliases, test_bucket_garbage, test_races, test_transfer
from tests.remote.support import files, has_weights, history, opened, train, trained
from tests.remote.sync import test_sync
from tests.remote.sync.test_sync import old_machine  # noqa: F401
from tests.support import HANG, kill_with_children, python, wait_until
from tests.system.seaweed import BUCKET, KEY, SECRET, Server

# The tests that every back end passes, and those of copies that lean most on the server.
globals().update({name: test for name, test in vars(test_backend).items() if "test_" in name})
for test in (
    test_transfer.test_a_copy_reads_as_its_source_and_so_does_a_copy_of_that,
    test_transfer.test_a_live_log_sends_only_new_bytes_and_ends_as_parquet,
    test_transfer.test_ranks_on_separate_disks_merge,
    test_transfer.test_many_may_push_the_same_run_at_once,
    test_transfer.test_two_histories_under_one_id_are_reported_and_the_others_go_on,
    test_transfer.test_what_keep_drops_is_freed_unless_another_run_has_it,
    test_transfer.test_deletions_and_undeletions_travel,
    test_format_upgrade.test_a_push_from_format_1_leaves_format_2_alone,
    test_format_upgrade.test_a_buckets_cache_follows_it_and_so_does_a_fork_from_there,
    test_open.test_an_open_bucket_shows_what_is_pushed_later,
    test_open.test_blobs_are_fetched_on_demand_checked_and_kept,
    test_aliases.test_an_alias_travels_without_its_run_and_what_it_leaves_is_freed,
    test_aliases.test_the_destination_keeps_what_its_own_alias_points_to,
    test_aliases.test_a_bucket_is_read_by_alias_and_forked_but_not_changed,
    test_aliases.test_a_remote_sync_sends_moves_and_a_new_machine_can_overrule_them,
    test_bucket_garbage.test_gc_removes_exactly_what_its_dry_run_says,
    test_bucket_garbage.test_gc_spares_what_a_push_has_found_or_sent_ahead_of_its_history,
    test_bucket_garbage.test_a_sync_indexes_a_large_bucket_bit_by_bit_and_then_reads_few_runs,
    test_races.test_the_notice_of_a_dead_collector_lapses,
    test_sync.test_a_run_that_is_alive_elsewhere_is_not_taken_over,
    test_sync.test_a_takeover_fences_the_old_machine,
):
    globals()[test.__name__] = test

_prefixes = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(folder := tmp_path_factory.mktemp("seaweed"))
    with pytest.MonkeyPatch.context() as patch:
        server.use(patch.setenv, patch.delenv)
        try:
            server.start()
            yield server
        finally:
            server.kill()
            shutil.rmtree(folder)


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FRESH", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return f"s3://{BUCKET}/team a/{next(_prefixes)}"


@pytest.fixture
def dest(bucket):
    return bucket


@pytest.fixture
def remote(bucket):
    return bucket


@pytest.fixture
def backend(bucket):
    return s3.S3(bucket)


def command(*arguments):
    words = [sys.executable, "-m", "runstore", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=HANG)


def test_more_than_a_page_of_objects_is_listed(store, root, bucket, monkeypatch):
    monkeypatch.setattr("runstore.remote.replicate.log_replication.SEGMENT_BYTES", 1)
    run = opened(root)
    for step in range(1010):
        run.log({"x": step}, step=step)
    store.push(bucket)
    assert len(files(bucket)) == 1011
    assert runstore.open(bucket).metrics("x")["value"].to_list() == list(range(1010))


def test_a_large_blob_goes_as_a_multipart_upload(store, root, bucket, backend, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)  # the least that S3 allows
    noise = np.random.default_rng(0).integers(0, 256, 12 << 20, np.uint8)
    with opened(root) as run:
        run.register(state={"w": noise})
        run.checkpoint(1)
    store.push(bucket)
    assert [listed for listed in backend.list("blobs").values() if '-3"' in listed.tag]
    assert (runstore.open(bucket).run("r").checkpoint().load()["state"]["w"] == noise).all()


def test_a_body_that_changes_on_its_way_is_refused(backend, monkeypatch):
    monkeypatch.setattr(s3, "RETRY_DELAYS", ())
    monkeypatch.setattr(s3, "_body", lambda data, real=s3._body: real(data) | {"Body": b"b" * 9000})
    with pytest.raises(StorageError, match="BadDigest"):
        backend.put("a/b", b"a" * 9000)
    assert not backend.has("a/b")


SCRIPT = """
    import random, sys, numpy as np, runstore
    store, remote, die_at = sys.argv[1], sys.argv[2] or None, int(sys.argv[3])
    random.seed(0)
    state = {"w": np.zeros(3)}
    with runstore.init(id="r", store=store, remote=remote, keep=runstore.Keep(best=0)) as run:
        run.register(state=state)
        for step in range(run.restore() + 1, 31):
            state["w"] = state["w"] * 0.9 + random.random()
            run.log({"w": state["w"][0]}, step=step)
            if step % 10 == 0:
                run.checkpoint(step)
            if step == die_at:
                input()
"""


def test_the_same_script_resumes_exactly_on_a_new_machine(bucket, tmp_path):
    arguments = [sys.executable, "-c", textwrap.dedent(SCRIPT), "old", bucket, "25"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE) as job:
        try:
            query = "from checkpoints where step = 20"
            wait_until(lambda: files(bucket) and runstore.open(bucket).sql(query).height)
        finally:
            kill_with_children(job)
    shutil.rmtree("old")
    resumed = python(SCRIPT, "new", bucket, 0)
    assert "restored the checkpoint at step 20" in resumed.stderr
    assert "Warning" not in resumed.stderr
    assert python(SCRIPT, "unbroken", "", 0).returncode == 0
    runs = [runstore.open(where).run("r") for where in (bucket, "unbroken")]
    assert len({tuple(run.metrics("w")["value"]) for run in runs}) == 1
    assert len({run.checkpoint().load()["state"]["w"].tobytes() for run in runs}) == 1
    everything = "".join(runstore.open(bucket).sql("select payload from events")["payload"])
    everything += repr(runs[0].provenance())
    assert KEY not in everything
    assert SECRET not in everything


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("AWS_SECRET_ACCESS_KEY", "hunter2"),
        ("AWS_ACCESS_KEY_ID", "hunter2"),
        ("AWS_ACCESS_KEY_ID", "hunter2\nmore"),
        ("AWS_SECRET_ACCESS_KEY", ""),
    ],
)
def test_credentials_that_fail_are_in_no_message(store, bucket, monkeypatch, variable, value):
    monkeypatch.setattr(s3, "RETRY_DELAYS", ())
    monkeypatch.setenv(variable, value)
    with pytest.raises(StorageError, match=bucket) as caught:
        store.push(bucket)
    told = "".join(traceback.format_exception(caught.value))
    assert not [secret for secret in ("hunter2", KEY, SECRET) if secret in told]


def test_a_refusal_points_to_the_credentials(store, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match="check the AWS credentials"):
        store.push(bucket)


def test_a_bucket_that_does_not_exist_is_an_error(server):
    with pytest.raises(StorageError, match="NoSuchBucket"):
        runstore.open("s3://misspelt/prefix")


def test_a_bucket_that_another_tool_has_copied_is_a_store(store, root, bucket, backend, tmp_path):
    train(opened(root), 4)
    store.push(bucket)
    for key in (
        "runstore.json",
        *(f"{top}/{name}" for top in ("runs", "blobs") for name in files(bucket, top)),
    ):
        (path := tmp_path / "copy" / key).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(backend.get(key).data)
    assert history(tmp_path / "copy") == history(root)
    assert has_weights(tmp_path / "copy", 4)


def test_the_commands_take_a_bucket(root, bucket):
    trained(root, 2)
    assert command("push", bucket).stdout.startswith("Pushed 1 run: ")
    assert "finished" in command("ls", "--store", bucket).stdout
    assert command("checkpoint", "export", "r", "w.safetensors", "--store", bucket).returncode == 0
    refused = command("rm", "r", "--store", bucket)
    assert (refused.returncode, "read-only" in refused.stderr) == (1, True)
    assert command("pull", bucket, "--store", "new").stdout.startswith("Pulled 1 run: ")
    assert history("new") == history(root)
    runstore.open(root).delete("r")
    runstore.open(root).push(bucket)
    assert "Deleted or overwritten runs: r" in command("gc", "--store", bucket).stdout
    assert not files(bucket, "blobs/state")


def test_gc_aborts_the_stores_abandoned_uploads_and_no_others(
    server, root, store, bucket, monkeypatch
):
    opened(root).finish()
    store.push(bucket)
    client, prefix = server.client(), bucket.removeprefix(f"s3://{BUCKET}/")
    for key in (f"{prefix}/blobs/values/ab/{'ab' * 32}", f"{prefix}/notes.tar"):
        upload = client.create_multipart_upload(Bucket=BUCKET, Key=key)["UploadId"]
        client.upload_part(Bucket=BUCKET, Key=key, UploadId=upload, PartNumber=1, Body=b"piece")
    remote = runstore.open(bucket)
    assert remote.gc().files == 0
    monkeypatch.setattr(bucket_garbage, "UPLOAD_LEASE", -3600)
    assert remote.gc(dry_run=True) == remote.gc() == Collected((), 1, 5)
    left = client.list_multipart_uploads(Bucket=BUCKET, Prefix=f"{prefix}/")["Uploads"]
    assert [upload["Key"] for upload in left] == [f"{prefix}/notes.tar"]


def test_a_push_and_a_run_outlast_the_death_of_the_server(server, store, root, bucket, monkeypatch):
    trained(root, 12)
    live = train(opened(root, "live", remote=bucket), 2)
    wait_until(lambda: files(bucket, "runs/live"))
    calls, before = itertools.count(), random.getstate()

    def put(*arguments, real=s3.S3.put):
        if next(calls) == 6:
            server.kill()
        return real(*arguments)

    monkeypatch.setattr(s3.S3, "put", put)
    monkeypatch.setattr(s3, "RETRY_DELAYS", (0.01,))
    try:
        with pytest.raises(StorageError, match=f"{bucket}.* does not answer"):
            store.push(bucket, runs="r")
        assert random.getstate() == before
        train(live, 4)
        with pytest.raises(StorageError, match="does not answer"):
            opened("empty", remote=bucket)
        assert not os.path.exists("empty")
    finally:
        server.kill()
        server.start()
    live.finish()
    assert runstore.open(bucket).runs()["run_id"].to_list() == ["live"]
    store.push(bucket)
    assert history(bucket) == history(root)
    assert all(has_weights(bucket, step) for step in range(2, 13, 2))


def test_an_export_that_follows_a_bucket_gets_what_is_pushed_later(
    store, root, bucket, monkeypatch
):
    run = train(opened(root), 2)
    store.push(bucket)
    later = iter([lambda: (run.log({"loss": 9}, step=3), run.finish(), store.push(bucket))])
    monkeypatch.setattr(
        live, "time", SimpleNamespace(sleep=lambda _: next(later)(), monotonic=time.monotonic)
    )
    exported = runstore.open(bucket).export(
        "tb", runs="r", to="tensorboard", keys="loss", follow=True
    )
    assert exported.records == 3
