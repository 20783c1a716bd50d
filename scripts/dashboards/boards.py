"""What each dashboard shows."""

from .panels import Json, dashboard, graph, stat, verdict
from .queries import (
    BEHIND_SECONDS,
    CLEAN_PASS_AGE,
    LAG,
    OLDEST_CLEAN_PASS_AGE,
    PIPELINE,
    SERVED,
    STUCK,
    SUSPENDED,
    TOP_STREAMS,
    WHOLE,
    highest,
    quantile,
    rate,
    series,
    stage_lag,
    top,
)

EACH = "{{namespace}} {{pipeline}}"
STREAM = "{{stream}}"
ABOUT_LAG = (
    "All that was committed longer ago than this is in ClickHouse, or is reported as missing. "
    "It rises while the producer or every sink is dead, and stays level while nothing is written."
)
ABOUT_LATENCY = (
    "From a batch's oldest change being queued to its being served. Empty while nothing is written."
)

AT_A_GLANCE = [
    verdict(
        "Is it whole?",
        "The verdict of the pipeline's worst stream. "
        "Unverified means that no running reconciler has had a clean pass over every stream.",
        WHOLE,
    ),
    stat("How fresh?", ABOUT_LAG, LAG, "s", {BEHIND_SECONDS: "orange", 900: "red"}, decimals=1),
    verdict("Stuck on what?", "`tidemark status` gives the details, and what to do.", STUCK),
    stat(
        "Last proven equal",
        "The time since a full pass of the reconciler left no difference, in the oldest stream.",
        OLDEST_CLEAN_PASS_AGE,
        "s",
        {},
        noValue="Never",
        decimals=0,
    ),
]

SUSPENSIONS = graph(
    "Suspended streams",
    "For how long each has been suspended, with the cause and the blocker. The other streams go on.",
    "s",
    {
        "{{pipeline}}.{{stream}}: {{cause}} {{blocker}}": (
            f"time() - min by ({PIPELINE}, stream, cause, blocker) ({SUSPENDED})"
        )
    },
)


def total(name: str) -> str:
    return f"sum by ({PIPELINE}) ({highest(name, f'{PIPELINE}, stream')})"


def by_stream(title: str, about: str, unit: str, query: str) -> Json:
    return graph(f"{title}, top {TOP_STREAMS} streams", about, unit, {STREAM: top(query)})


def quantiles(name: str) -> dict[str, str]:
    return {f"p{percent}": quantile(percent / 100, name) for percent in (50, 95, 99)}


OVERVIEW = {
    "At a glance": AT_A_GLANCE,
    "Flow": [
        graph("Lag", ABOUT_LAG, "s", {EACH: LAG}),
        graph(
            "Commit to served, p99", ABOUT_LATENCY, "s", {EACH: quantile(0.99, "commit_to_served_seconds")}
        ),
        graph(
            "Rows stored",
            "Inserted into ClickHouse, replays included.",
            "rowsps",
            {EACH: rate("stored_rows_total")},
        ),
    ],
    "Trouble": [
        SUSPENSIONS,
        graph(
            "Known to be missing",
            "Holes are ranges of events that Kafka no longer held. Parked records could not be stored.",
            "short",
            {f"{EACH} holes": total("holes"), f"{EACH} parked": total("parked_records")},
        ),
        graph(
            "Open gap",
            "How long an open transaction has held everything behind it.",
            "s",
            {EACH: highest("gap_age_seconds")},
        ),
        graph(
            "Retries",
            "Failures after which a stage tried again.",
            "ops",
            {f"{EACH} {{{{stage}}}}": rate("retries_total", f"{PIPELINE}, stage")},
        ),
    ],
}

DETAIL = {
    "At a glance": AT_A_GLANCE,
    "Progress": [
        graph(
            "Lag by stage",
            "The producer's is the age of the oldest change that is not in Kafka. "
            "The sink's is that of the oldest change in Kafka that is not served.",
            "s",
            {"{{stage}}": stage_lag()},
        ),
        graph("Commit to served", ABOUT_LATENCY, "s", quantiles("commit_to_served_seconds")),
        graph(
            "Watermarks",
            "The outbox's highest seq, and how far Kafka and ClickHouse have got.",
            "none",
            {
                "head": highest("outbox_head"),
                "published": highest("published_watermark"),
                "served, slowest stream": SERVED,
            },
            from_zero=False,
        ),
        SUSPENSIONS,
        graph(
            "Waiting in the outbox",
            "Seqs above the published watermark, rolled-back ones included.",
            "short",
            {"seqs": f"clamp_min({highest('outbox_head')} - {highest('published_watermark')}, 0)"},
        ),
        graph(
            "Outbox size",
            "On PostgreSQL's disk. Past the limit, capture stops queuing and every stream needs a resync.",
            "bytes",
            {"size": highest("outbox_bytes"), "limit": f"{highest('outbox_limit_bytes')} > 0"},
        ),
        by_stream(
            "Consumer lag",
            "Offsets in Kafka that the sinks have yet to store.",
            "short",
            highest("consumer_lag_offsets", "stream"),
        ),
        graph(
            "Open gap",
            "How long an open transaction has held everything behind it. `tidemark status` names it.",
            "s",
            {"age": highest("gap_age_seconds")},
        ),
    ],
    "Throughput": [
        graph(
            "Rows",
            "Published to Kafka, stored in ClickHouse, and queued by loads.",
            "rowsps",
            {
                "published": rate("published_events_total"),
                "stored": rate("stored_rows_total"),
                "loaded": rate("loaded_rows_total"),
            },
        ),
        by_stream("Rows stored", "Replays included.", "rowsps", rate("stored_rows_total", "stream")),
        graph(
            "Bytes",
            "Before compression.",
            "Bps",
            {"published": rate("published_bytes_total"), "stored": rate("stored_bytes_total")},
        ),
        graph(
            "Rows in a batch",
            "The mean. Batches that are always at `batch_rows` mean a backlog.",
            "short",
            {"{{stage}}": f"{rate('batch_rows_sum', 'stage')} / {rate('batch_rows_count', 'stage')}"},
        ),
    ],
    "Processes": [
        graph(
            "Ready",
            "Processes of each stage that are working or standing by.",
            "none",
            {"{{stage}}": f"sum by (stage) ({series('stage_ready')})"},
        ),
        graph(
            "Leader",
            "The producer that holds the lease.",
            "none",
            {"{{instance}}": f"{highest('producer_leader', 'instance')} > 0"},
        ),
        graph(
            "Retries",
            "Failures after which a stage tried again, by the server that the error names.",
            "ops",
            {"{{stage}}: {{cause}}": f"{rate('retries_total', 'stage, cause')} > 0"},
        ),
        graph(
            "CPU",
            "Cores in use.",
            "short",
            {"{{instance}}": rate("process_cpu_seconds_total", "instance")},
        ),
        graph(
            "Memory",
            "Resident.",
            "bytes",
            {"{{instance}}": highest("process_resident_memory_bytes", "instance")},
        ),
    ],
}

CONSISTENCY = {
    "At a glance": AT_A_GLANCE,
    "Known to be missing": [
        by_stream(
            "Holes",
            "Ranges of events that Kafka no longer held. A full pass closes them. Empty without any.",
            "short",
            f"{highest('holes', 'stream')} > 0",
        ),
        by_stream(
            "Parked records",
            "`tidemark parked list` says why. Empty without any.",
            "short",
            f"{highest('parked_records', 'stream')} > 0",
        ),
        by_stream(
            "Age of the copy",
            "The copy has every change older than this. A heartbeat renews it every 2 s.",
            "s",
            f"time() - {highest('as_of_timestamp_seconds', 'stream')}",
        ),
        graph(
            "Loads and resyncs",
            "The copy is not whole until these are done.",
            "short",
            {
                "loads {{state}}": f"sum by (state) ({highest('loads', 'stream, state')})",
                "resyncs": total("resyncs_owed"),
            },
        ),
    ],
    "Reconciler": [
        by_stream(
            "Age of the last clean pass",
            "It keeps rising while the reconciler is dead. A pass is not clean while a row is parked.",
            "s",
            CLEAN_PASS_AGE,
        ),
        graph(
            "Drift found and repaired",
            "Rows that a full pass found to differ, and rows that were then seen to be equal.",
            "rowsps",
            {
                f"{STREAM} {{{{kind}}}}": top(f"{rate('differences_total', 'stream, kind')} > 0"),
                "repaired": rate("repairs_total"),
            },
        ),
        graph(
            "Next reclaim",
            "The time until deleted and overwritten values are next removed. Below 0 it is overdue.",
            "s",
            {"soonest stream": f"min({highest('reclaim_due_timestamp_seconds', 'stream')}) - time()"},
            from_zero=False,
        ),
        graph(
            "Verified and served",
            "The lowest stream's served watermark when its last clean pass began, and now.",
            "none",
            {"verified": f"min({highest('verified_watermark', 'stream')} > 0)", "served": SERVED},
            from_zero=False,
        ),
        graph(
            "Left by the last pass",
            "Unchecked keys were in flight throughout the pass. `tidemark status` names the streams.",
            "short",
            {
                "streams that differ": total("drift_unmended"),
                "streams at the brake": total("reconciler_braked"),
                "unchecked keys": total("unchecked_keys"),
            },
        ),
        graph(
            "Lost history",
            "Times that the running producers have found PostgreSQL or Kafka to have gone back.",
            "short",
            {"incidents": f"sum({series('incidents_total')})"},
        ),
    ],
}

SEARCH = {
    "At a glance": AT_A_GLANCE,
    "Requests": [
        graph(
            "Requests",
            "By operation.",
            "reqps",
            {"{{operation}}": rate("search_requests_total", "operation")},
        ),
        graph(
            "Latency",
            "Of requests that were answered, with any wait for `at_least`.",
            "s",
            quantiles("search_duration_seconds"),
        ),
        graph(
            "Latency by operation, p95",
            "Of requests that were answered, with any wait for `at_least`.",
            "s",
            {"{{operation}}": quantile(0.95, "search_duration_seconds", "operation")},
        ),
    ],
    "What answers lacked": [
        graph(
            "Refusals",
            "By HTTP status. 503 means that ClickHouse, or PostgreSQL for the guard, is away.",
            "reqps",
            {"{{status}}": rate("search_requests_total", "status", 'status!="200"')},
        ),
        graph(
            "Degraded answers",
            "Answers that lacked their text search, their vector search or a pin.",
            "reqps",
            {f"{STREAM} without {{{{missing}}}}": rate("search_degraded_total", "stream, missing")},
        ),
        graph(
            "Withheld candidates",
            "Rows of the copy that have expired, or that PostgreSQL no longer vouched for.",
            "rowsps",
            {"{{reason}}": rate("search_dropped_total", "reason")},
        ),
    ],
}

BOARDS: dict[str, Json] = {
    "overview": dashboard("overview", "Overview", OVERVIEW, many_pipelines=True),
    "pipeline": dashboard("pipeline", "Pipeline", DETAIL),
    "consistency": dashboard("consistency", "Consistency", CONSISTENCY),
    "search": dashboard("search", "Search", SEARCH),
}
