"""Prints a stream's events from the earliest, in either framing: BROKERS PIPELINE STREAM."""

import io
import json
import sys
from collections.abc import Callable
from typing import Any

import fastavro
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, TopicPartition

brokers, pipeline, stream = sys.argv[1:]
settings = {
    "bootstrap.servers": brokers,
    "group.id": f"{pipeline}.example",
    "isolation.level": "read_committed",
    "auto.offset.reset": "earliest",
    "enable.auto.commit": False,
}


def or_number(convert: Callable[..., object]) -> Callable[..., object]:
    """Keeps the number where datetime cannot hold the value: an infinity, or the time 24:00."""

    def read(number: int, *schemas: object) -> object:
        try:
            return convert(number, *schemas)
        except (OverflowError, ValueError):
            return number

    return read


for kind in ["int-date", "long-time-micros", "long-timestamp-micros", "long-local-timestamp-micros"]:
    fastavro.read.LOGICAL_READERS[kind] = or_number(fastavro.read.LOGICAL_READERS[kind])

schemas: dict[str, Any] = {}
announcements = Consumer(settings)
announcements.assign([TopicPartition(f"{pipeline}._schemas", 0, OFFSET_BEGINNING)])


def schema_of(frame: str) -> Any:
    """A schema is published before any event that uses it."""
    while frame not in schemas:
        message = announcements.poll(60)
        if message is None or message.error():
            raise LookupError(f"found no schema for frame {frame}")
        record = json.loads(message.value() or "{}")
        if record.get("schema", {}).get("stream") == stream:
            number = record["registry_id"]
            its_frame = f"c301{record['fingerprint']}" if number is None else f"00{number:08x}"
            schemas[its_frame] = fastavro.parse_schema(record["avro"])
    return schemas[frame]


events = Consumer(settings)
events.subscribe([f"{pipeline}.{stream}"])
while True:
    for event in events.consume(1000, timeout=0.1):
        if event.error():
            raise KafkaException(event.error())
        reason = dict(event.headers() or []).get("tidemark.parked")
        if value := event.value():
            length = 5 if value[0] == 0 else 10
            schema = schema_of(value[:length].hex())
            row: Any = fastavro.schemaless_reader(io.BytesIO(value[length:]), schema)
            if reason and row["_deleted"]:  # A parked row in format 1.
                row.update(_deleted=False, _parked=reason)
            print(row, flush=True)
        else:
            print("parked" if reason else "gone", event.key(), flush=True)
