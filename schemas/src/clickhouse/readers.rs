//! The role for analysts and BI tools.

use super::cluster::on_cluster;
use super::ddl::SERVED_VIEW;
use super::views::View;
use super::{ident, list, qualified};
use crate::names::Names;
use crate::spec::StreamSpec;

/// With these, a query means what it does in PostgreSQL. A view cannot impose them on its reader.
const SETTINGS: [&str; 8] = [
    // Otherwise these give zeros and empty text: an outer join, an aggregate over no row, and ROLLUP.
    "join_use_nulls = 1",
    "aggregate_functions_null_for_empty = 1",
    "group_by_use_nulls = 1",
    "cast_keep_nullable = 1",
    // In `SELECT round(a) AS a … WHERE a > 1`, the condition is on the column.
    "prefer_column_name_to_alias = 1",
    "union_default_mode = 'DISTINCT'",
    "intersect_default_mode = 'DISTINCT'",
    "except_default_mode = 'DISTINCT'",
];

/// ClickHouse 26.7 multiplies a correlated `sum` or `count` by the number of outer rows that ask for it. An error is better.
const NO_CORRELATION: &str = "allow_experimental_correlated_subqueries = 0";

/// Each can be repeated. A server refuses a setting that it lacks.
pub fn statements(names: &Names, streams: &[StreamSpec], has_correlation: bool) -> Vec<String> {
    let settings = SETTINGS.into_iter().chain(has_correlation.then_some(NO_CORRELATION));
    let (role, cluster) = (ident(&format!("{}_reader", names.pipeline())), on_cluster(names));
    let views = streams
        .iter()
        .flat_map(|spec| View::all(spec.pin_retention.is_some()).map(|view| view.name(&spec.name)));
    let grant = |view: String| format!("GRANT{cluster} SELECT ON {} TO {role}", qualified(names, &view));
    [
        format!("CREATE ROLE IF NOT EXISTS {role}{cluster}"),
        format!("ALTER ROLE {role}{cluster} SETTINGS {}", list(settings.map(str::to_owned))),
    ]
    .into_iter()
    .chain(views.chain([SERVED_VIEW.to_owned()]).map(grant))
    .collect()
}
