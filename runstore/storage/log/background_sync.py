"""The thread behind a log's writer: it syncs, renews the lease, and retries refused writes."""

import threading
import time
from contextlib import suppress

from runstore.errors import StateError
from runstore.storage.log.lease import Lease
from runstore.storage.log.wal import LogWriter

SYNC_INTERVAL = 0.5  # seconds
MAX_REST = 20.0  # seconds between retries


def start(writer: LogWriter, lease: Lease) -> None:
    """Start the thread, which ends when the writer is closed."""
    threading.Thread(target=_loop, args=(writer, lease), name="runstore-sync", daemon=True).start()


def _loop(writer: LogWriter, lease: Lease) -> None:
    resting_until = time.monotonic()
    while not writer.wait_until_closed(SYNC_INTERVAL):
        began = time.monotonic()
        lease.renew()
        rested = began >= resting_until
        try:
            if rested or not writer.segment.error:
                writer.sync()
            else:
                lease.check_fence()
            if rested:
                writer.roll_over_if_due()
                writer.retry()
            writer.after_sync()  # the check of the fence has made NFS renew the folder's names
        except StateError:
            return
        except (OSError, Warning):
            # A retry copies all that is held, and log() waits meanwhile.
            resting_until = time.monotonic() + min(10 * (time.monotonic() - began), MAX_REST)
            if writer.unsaved:
                with suppress(Warning):  # raised under -W error, and must not end the retries
                    writer.warn_of(writer.segment.error or writer.waiting_error)
