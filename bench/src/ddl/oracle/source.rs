//! Reads from PostgreSQL what a stream's view should show.

use anyhow::Result;
use tokio_postgres::Client;

use super::catalog::Column;
use super::forms::Form;
use super::names::Names;
use super::sheet::{Heading, Sheet, list, scalar};
use crate::ddl::file::Entry;
use crate::ddl::step::identifier;

pub struct Source {
    pub sheet: Sheet,
    pub has_unholdable_value: bool,
}

/// One column of the view, and the SQL that reads it.
struct Field {
    heading: Heading,
    form: Form,
    is_list: bool,
    sql: String,
}

/// The database's locale, unless that has two decimal places.
const MONEY_AS_DOCUMENTED: &str = "SET lc_monetary = 'C';
    SELECT set_config('lc_monetary', split_part(entry, '=', 2), false)
    FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) entry
    WHERE datname = current_database() AND setrole = 0 AND entry LIKE 'lc_monetary=%';
    SELECT set_config('lc_monetary', 'C', false) WHERE scale(0::money::numeric) = 2";

pub async fn fix_settings(postgres: &Client) -> Result<()> {
    let sql = "SET TimeZone = UTC; SET DateStyle = ISO; SET IntervalStyle = postgres;
               SET bytea_output = hex; SET extra_float_digits = 1";
    Ok(postgres.batch_execute(sql).await?)
}

/// `None` if the stream's table or view is gone.
pub async fn read(postgres: &Client, entry: &Entry, names: &Names) -> Result<Option<Source>> {
    postgres.batch_execute(MONEY_AS_DOCUMENTED).await?;
    let Some((table, read)) = entry.relations(postgres).await? else { return Ok(None) };
    let ordering = entry.stream.order_by.as_ref().and_then(|name| names.find(&read, name));
    let is_key = |column: &Column| {
        table.columns.iter().any(|it| it.is_key && it.name == column.name)
            || ordering.is_some_and(|it| it.number == column.number)
    };
    let fields: Vec<Field> =
        read.columns.iter().flat_map(|it| fields(it, is_key(it), names.allowed(&read, it))).collect();

    let marker = |name: &Option<String>| names.find(&read, name.as_ref()?);
    let mut conditions = vec!["true".to_owned()];
    conditions.extend(marker(&entry.stream.soft_delete).map(|column| {
        let test = if column.form == Form::Bool { "IS NOT TRUE" } else { "IS NULL" };
        format!("{} {test}", identifier(&column.name))
    }));
    let unexpired = |column: &Column| format!("({} <= now()) IS NOT TRUE", identifier(&column.name));
    conditions.extend(marker(&entry.stream.expiry).map(unexpired));
    conditions.extend(marker(&entry.stream.filter).map(|column| format!("{} > 0", identifier(&column.name))));
    let readings: Vec<_> = fields.iter().map(|field| field.sql.as_str()).collect();
    let sql = format!(
        "SELECT {} FROM {} source WHERE {}",
        readings.join(", "),
        read.name,
        conditions.join(" AND ")
    );

    let (mut rows, mut has_unholdable_value) = (Vec::new(), false);
    for row in postgres.query_typed(&sql, &[]).await? {
        let cell = |(place, field): (usize, &Field)| {
            let values: Vec<Option<&[u8]>> =
                if field.is_list { row.get(place) } else { vec![row.get(place)] };
            has_unholdable_value |= values.iter().flatten().any(|value| !field.form.can_hold(value));
            let cells: Vec<_> = values.into_iter().map(scalar).collect();
            if field.is_list { list(&cells) } else { cells.concat() }
        };
        rows.push(fields.iter().enumerate().map(cell).collect());
    }
    let headings = fields.into_iter().map(|field| field.heading).collect();
    Ok(Some(Source { sheet: Sheet { headings, rows }, has_unholdable_value }))
}

fn fields(column: &Column, is_key: bool, names: Vec<String>) -> Vec<Field> {
    let value = format!("source.{}", identifier(&column.name));
    let single = |names, form: Form, value: &str| Field {
        heading: Heading { names, clickhouse_type: form.clickhouse_type() },
        form,
        is_list: false,
        sql: form.reading(value),
    };
    let elements = |names, form: Form, array: &str| Field {
        heading: Heading { names, clickhouse_type: format!("Array({})", form.clickhouse_type()) },
        form,
        is_list: true,
        sql: format!(
            "ARRAY(SELECT {} FROM (SELECT unnest({array}) AS element) elements)",
            form.reading("element")
        ),
    };
    match (column.form, column.is_array, is_key) {
        (_, true, true) => vec![single(names, Form::Text, &value)],
        (Form::Integer { .. }, false, true) => vec![single(names, Form::Integer { bits: 64 }, &value)],
        (Form::Vector, false, _) => vec![elements(names, Form::Float32, &format!("{value}::real[]"))],
        (form, false, _) => vec![single(names, form, &value)],
        (form, true, false) => {
            let shape = format!(
                "CASE WHEN cardinality({value}) = 0 OR (array_ndims({value}), array_lower({value}, 1)) = (1, 1)
                      THEN '' ELSE array_dims({value}) END"
            );
            let shape_names = names.iter().map(|name| format!("{name}__shape")).collect();
            vec![elements(names, form, &value), single(shape_names, Form::Text, &shape)]
        }
    }
}
