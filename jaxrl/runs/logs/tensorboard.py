"""TensorBoard's event files, one per seed.

Only the format comes from tensorboardX. Its writer keeps a thread and a file open per seed, and
hides a full disk.
"""

import struct
import time
from collections.abc import Sequence
from pathlib import Path

from jaxrl.runs.logs.rows import Logger, Row, scalars


def open_tensorboard(folder: Path, earlier: Sequence[Row]) -> Logger:
    """A logger that replaces older event files with the rows so far, so no step shows twice."""
    file_name = f"events.out.tfevents.{time.time_ns()}.jaxrl"
    # The "relative" axis then shows the run's seconds, without its pauses.
    clock_zero = time.time() - (earlier[-1]["seconds"] if earlier else 0)
    for old in folder.glob("seed_*/events.out.tfevents.*.jaxrl"):
        old.unlink()

    def log(rows: Sequence[Row]) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.proto.summary_pb2 import Summary

        for row in rows:
            path = folder / f"seed_{row['seed']}" / file_name
            values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars(row).items()]
            events = [Event(step=row["steps"], summary=Summary(value=values))]
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                # START makes a TensorBoard that is open drop what it read from the older files.
                start = Event(session_log=SessionLog(status=SessionLog.START))
                events = [Event(file_version="brain.Event:2"), start, *events]
            with path.open("ab") as file:
                for event in events:
                    event.wall_time = clock_zero + row["seconds"]
                    file.write(_record(event.SerializeToString()))

    # Without earlier rows, the first step need not wait for the import of tensorboardX.
    if earlier:
        log(earlier)
    return log


def _record(data: bytes) -> bytes:
    """A TFRecord: the length and the data, each followed by its checksum."""
    from tensorboardX.record_writer import masked_crc32c

    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
