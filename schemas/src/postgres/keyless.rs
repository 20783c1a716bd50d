//! The SQL for a table with no unique key. It is walked in the order of its pages, and a batch of its keys is looked up at once.

use std::collections::BTreeSet;

use super::compare::column_of;
use super::{ident, list};
use crate::binding::Binding;
use crate::keyless::{COUNT, DIGEST, LOCATOR, MAX_SCANNED_BYTES};
use crate::source::Attribute;

/// The column of [`walked`] that has the row's `ctid`.
pub(super) const PLACE: &str = "_row_place";
/// A chunk's end is looked for in as many pages as would hold it at this density, so that wide rows still fill it.
const ROWS_PER_PAGE: usize = 20;
const MIN_PAGES: usize = 16;

/// The value of one of the key's columns for the table's row `r`. The trigger computes it in the same way.
pub(super) fn key_value(binding: &Binding, column: &Attribute) -> String {
    match (column.number, &binding.keyless, binding.locator()) {
        (LOCATOR, _, Some(locator)) => format!("pg_catalog.concat({})", column_of(locator)),
        // A server in FIPS mode has no `md5`.
        (DIGEST, Some(keyless), _) => format!(
            "pg_catalog.encode(pg_catalog.substr(pg_catalog.sha256(pg_catalog.convert_to(pg_catalog.concat(ROW({})), \
             pg_catalog.getdatabaseencoding())), 1, 16), 'hex')::pg_catalog.uuid",
            list(keyless.digested.iter().map(|name| format!("r.{}", ident(name))))
        ),
        _ => column_of(column),
    }
}

/// A select list on the table, for all that a query may read. The role may have no right to the other columns.
fn columns(binding: &Binding) -> String {
    let carried =
        binding.schema.columns().filter(|it| it.attribute > 0).map(|it| &binding.attribute(it).name);
    let names: BTreeSet<_> =
        carried.chain(binding.filter.iter().flat_map(|filter| &filter.columns)).collect();
    let computed = binding.table_key_columns().filter(|column| column.number < 0);
    let computed = computed.map(|column| format!("{} AS {}", key_value(binding, column), column.sql_name()));
    list(names.into_iter().map(|name| format!("r.{}", ident(name))).chain(computed))
}

/// The table with its key's columns, and with each duplicate. `clauses` follow its name.
pub(super) fn walked(binding: &Binding, clauses: &str) -> String {
    format!(
        "(SELECT r.ctid AS {PLACE}, {} FROM {} r {clauses})",
        columns(binding),
        binding.source.table.sql_name()
    )
}

/// The distinct rows with their counts, among those whose key is bound as one `text[]` for each of its columns.
pub(super) fn counted(binding: &Binding) -> String {
    let table = &binding.source.table;
    let bound = |number| binding.table_key.iter().position(|key| *key == number).map_or(0, |place| place + 1);
    let name = |number| table.column_at(number).map(Attribute::sql_name).unwrap_or_default();
    let conditions = match binding.locator() {
        None => vec!["true".to_owned()],
        // NULL is queued as empty text. One condition for both would keep the index from being used.
        Some(locator) => {
            let (keys, column) = (format!("${}", bound(LOCATOR)), column_of(locator));
            let value = match locator.is_varying_text() {
                true => "k".to_owned(),
                false => format!(
                    "nullif(k, '')::{}",
                    if locator.key_kind().is_integer() { "bigint".to_owned() } else { locator.cast() }
                ),
            };
            let is_among = format!("{column} IN (SELECT {value} FROM unnest({keys}) k)");
            [is_among]
                .into_iter()
                .chain((!locator.not_null).then(|| format!("{column} IS NULL AND '' = ANY ({keys})")))
                .collect()
        }
    };
    let rows = |condition: &String| {
        format!(
            "SELECT {} FROM {} r WHERE {condition} AND {}",
            columns(binding),
            table.sql_name(),
            binding.passes()
        )
    };
    format!(
        "(SELECT DISTINCT ON ({digest}) *, count(*) OVER (PARTITION BY {digest}) AS {} FROM ({} OFFSET 0) located \
         WHERE {digest} IN (SELECT k::uuid FROM unnest(${}) k))",
        name(COUNT),
        conditions.iter().map(rows).collect::<Vec<_>>().join(" UNION ALL "),
        bound(DIGEST),
        digest = name(DIGEST)
    )
}

/// A condition that the row `t`, whose key's columns are `k0` and so on, has the key with these values.
pub(super) fn has_key(values: &[String]) -> String {
    let equals = |(place, value): (usize, &String)| format!("t.k{place} = {value}");
    values.iter().enumerate().map(equals).collect::<Vec<_>>().join(" AND ")
}

fn sizes(binding: &Binding) -> String {
    let members = list(binding.source.table.members.keys().map(u32::to_string));
    format!("(SELECT pg_relation_size(member) AS bytes FROM unnest(ARRAY[{members}]::oid[]) member) sizes")
}

/// A query that has a row if the table is too large to be read without an index.
pub(super) fn too_large(binding: &Binding) -> String {
    format!("SELECT FROM {} HAVING sum(bytes) > {MAX_SCANNED_BYTES}", sizes(binding))
}

/// As [`super::rows::RowQueries::chunk_end`]. The bound is a `ctid`, and holds in every partition at once.
pub(super) fn chunk_end(binding: &Binding, within: &str, has_lower: bool, rows: usize) -> String {
    let table = &binding.source.table;
    let lower = if has_lower { "($1)[1]" } else { "'(0,0)'" };
    let pages = (rows / ROWS_PER_PAGE / table.members.len().max(1)).max(MIN_PAGES);
    let page = format!("(({lower}::point)[0]::bigint + {pages})");
    let end = format!("concat('(', {page}, ',0)')::tid");
    format!(
        "SELECT ARRAY[concat(place)] FROM coalesce((SELECT r.ctid FROM {} r WHERE {within} AND r.ctid > {lower}::tid \
         AND r.ctid <= {end} ORDER BY r.ctid OFFSET {} LIMIT 1), (SELECT {end} FROM {} \
         HAVING max(bytes) > {page} * current_setting('block_size')::bigint)) place WHERE place IS NOT NULL",
        table.sql_name(),
        rows.saturating_sub(1),
        sizes(binding)
    )
}
