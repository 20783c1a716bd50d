"""PromQL that several panels share. It uses no recording rule, so the dashboards work without them."""

from typing import NamedTuple

PIPELINE = "namespace, pipeline"
# How long a dead process is remembered, as in the rules.
MEMORY = "7d"
# A stage that is less far behind than this is not stuck, whatever one of its processes complains of.
STUCK_SECONDS = 5
BEHIND_SECONDS = 30
# A graph of more cannot be read.
TOP_STREAMS = 5


def series(name: str, *matchers: str) -> str:
    metric = name if name.startswith("process_") else f"tidemark_{name}"
    return metric + "{" + ", ".join(['namespace=~"$namespace"', 'pipeline=~"$pipeline"', *matchers]) + "}"


def remembered(selector: str) -> str:
    return f"last_over_time({selector}[{MEMORY}])"


def highest(name: str, by: str = PIPELINE, *matchers: str) -> str:
    """For what every process of a stage knows of the whole pipeline. A sum would count it once for each."""
    return f"max by ({by}) ({series(name, *matchers)})"


def rate(name: str, by: str = PIPELINE, *matchers: str) -> str:
    return f"sum by ({by}) (rate({series(name, *matchers)}[$__rate_interval]))"


def quantile(share: float, name: str, by: str = PIPELINE) -> str:
    return f"histogram_quantile({share}, {rate(f'{name}_bucket', f'{by}, le')})"


def top(query: str) -> str:
    """The streams that peak highest in the range on show. A plain `topk` would choose anew at each point."""
    peaks = f"max by (stream) (max_over_time(({query})[$__range:$__interval] @ end()))"
    return f"({query}) and on (stream) topk({TOP_STREAMS}, {peaks})"


def stage_lag(*matchers: str) -> str:
    stamp = series("caught_up_timestamp_seconds", *matchers)
    each = f"timestamp({stamp}) - {stamp} or time() - {remembered(stamp)}"
    return f"clamp_min(min by ({PIPELINE}, stage) ({each}), 0)"


LAG = f"max by ({PIPELINE}) ({stage_lag()}) and count by ({PIPELINE}) ({stage_lag()}) == 2"
SERVED = f"min by ({PIPELINE}) ({highest('served_watermark', f'{PIPELINE}, stream')})"

_CLEAN_PASS = series("clean_pass_timestamp_seconds")
_LAST_CLEAN_PASS = (
    f"max by ({PIPELINE}, stream) "
    f"({_CLEAN_PASS} or {remembered(_CLEAN_PASS)} unless on ({PIPELINE}) {_CLEAN_PASS})"
)
CLEAN_PASS_AGE = f"time() - ({_LAST_CLEAN_PASS} > 0)"
# One stream that was never verified leaves the pipeline unverified.
OLDEST_CLEAN_PASS_AGE = f"time() - (min by ({PIPELINE}) ({_LAST_CLEAN_PASS}) > 0)"


class Answer(NamedTuple):
    """What a panel says of the pipelines for which `when` has a series, unless an earlier answer holds."""

    text: str
    colour: str
    when: str


def first_of(answers: list[Answer]) -> str:
    """The place in the list of the first answer that holds, from 1."""
    return "\nor ".join(
        f"{place} * group by ({PIPELINE}) ({answer.when})" for place, answer in enumerate(answers, 1)
    )


KNOWN = remembered(series("build_info"))


def _has_verdict(verdict: str) -> str:
    return series("verdict", f'verdict="{verdict}"') + " > 0"


_REPORTED = _has_verdict("whole")

WHOLE = [
    Answer("No: holes", "red", f"{series('holes')} > 0"),
    Answer("No: rows differ", "red", f"{series('drift_unmended')} > 0"),
    Answer("No: parked rows", "orange", f"{series('parked_records')} > 0"),
    Answer("No: a load failed", "red", series("loads", 'state="failed"') + " > 0"),
    Answer("No: see `tidemark status`", "red", _has_verdict("not_whole")),
    Answer("Not yet: loading", "blue", f"{series('loads')} > 0"),
    Answer("Not yet: a resync is pending", "orange", f"{series('resyncs_owed')} > 0"),
    Answer("Not yet: behind", "orange", _has_verdict("behind")),
    Answer("Yes", "green", f"{_REPORTED} and on ({PIPELINE}) min by ({PIPELINE}) ({_CLEAN_PASS}) > 0"),
    Answer("Yes, unverified", "green", _REPORTED),
    Answer("Unknown", "text", KNOWN),
]


def _without(stage: str) -> str:
    return f"{KNOWN} unless on ({PIPELINE}) " + series("stage_ready", f'stage="{stage}"')


def _failing(cause: str) -> str:
    failing = series("stage_failing", 'stage=~"producer|sink"', f'cause="{cause}"')
    return f"{failing} > 0 unless on ({PIPELINE}, stage) {stage_lag()} < {STUCK_SECONDS}"


SUSPENDED = series("suspended_since_timestamp_seconds")

STUCK = [
    Answer("Nothing is running", "red", f"{KNOWN} unless on ({PIPELINE}) {series('build_info')}"),
    Answer("No producer", "red", _without("producer")),
    Answer("No sink", "red", _without("sink")),
    Answer("PostgreSQL", "red", _failing("postgresql")),
    Answer("Kafka", "red", _failing("kafka")),
    Answer("ClickHouse", "red", _failing("clickhouse")),
    Answer("The schema registry", "red", _failing("registry")),
    Answer("An error: see status", "red", _failing("other")),
    Answer("An open transaction", "orange", f"{series('gap_age_seconds')} > {STUCK_SECONDS}"),
    Answer("A stream is suspended", "orange", SUSPENDED),
    Answer("The producer is behind", "orange", stage_lag('stage="producer"') + f" > {BEHIND_SECONDS}"),
    Answer("The sink is behind", "orange", stage_lag('stage="sink"') + f" > {BEHIND_SECONDS}"),
    Answer("Not stuck", "green", LAG),
    Answer("Starting", "blue", KNOWN),
]
