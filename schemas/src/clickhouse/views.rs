//! The views that readers query: the live rows and the rows at a pin, each with types for querying and in exact form.

use super::archive::and_not_archived;
use super::casts::{Shown, shown};
use super::cluster::{everywhere, view_settings};
use super::dialect::Dialect;
use super::history::History;
use super::layout::{all_columns, index_type, indexes};
use super::merged::select_final;
use super::{ddl, ident, is_live, labels, list, literal, qualified, rows_table};
use crate::fit::Fit;
use crate::names::Names;
use crate::stream::{Column, StreamSchema};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub is_pinned: bool,
    pub is_exact: bool,
}

impl View {
    /// The one that says which generation serves, and so is made last.
    pub const MAIN: Self = Self { is_pinned: false, is_exact: false };
    pub const ALL: [Self; 4] = [
        Self { is_pinned: true, is_exact: true },
        Self { is_pinned: true, is_exact: false },
        Self { is_pinned: false, is_exact: true },
        Self::MAIN,
    ];

    pub fn all(has_history: bool) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |view| has_history || !view.is_pinned)
    }

    pub fn name(self, stream: &str) -> String {
        format!(
            "{stream}{}{}",
            if self.is_exact { "__exact" } else { "" },
            if self.is_pinned { "_at" } else { "" }
        )
    }

    pub fn label(self, schema: &StreamSchema) -> String {
        if self.is_pinned { labels::of_pinned_rows(schema) } else { labels::of_live_rows(schema) }
    }

    /// Whether `label` is this view's for the same table under a later schema.
    pub fn is_ahead(self, label: &str, schema: &StreamSchema) -> bool {
        let version = label.rsplit(' ').next().and_then(|version| version.parse().ok());
        version.is_some_and(|version| {
            version > schema.version && label == self.label(&StreamSchema { version, ..schema.clone() })
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Views<'a> {
    pub names: &'a Names,
    pub schema: &'a StreamSchema,
    pub dialect: Dialect,
    pub fit: &'a Fit,
}

/// `value`, in a query that fails on a row that meets `condition`. ClickHouse leaves out the whole expression where the
/// column is not read. It may evaluate it before the view has passed over a tombstone.
fn refusing(value: &str, row: &str, condition: &str, message: &str) -> String {
    format!("if({}, defaultValueOfArgumentType({value}), {value})", refusal(row, condition, message))
}

fn refusal(row: &str, condition: &str, message: &str) -> String {
    format!("throwIf({condition} AND NOT {row}_deleted, {})", literal(message))
}

impl Views<'_> {
    fn misfit_message(&self, view: View, column: &Column) -> String {
        format!(
            "column {} has a value that its type in this view cannot hold: read it from {}.{}, or give the column \
             another type under `types` in Tidemark's file, such as String or Float64",
            column.name,
            self.names.database(),
            View { is_exact: true, ..view }.name(&self.schema.stream)
        )
    }

    /// An index is on the bare cast, so a column that has one is checked beside it, in every query.
    fn is_checked_beside(&self, view: View, column: &Column) -> bool {
        view == View::MAIN
            && self.dialect.skips_exactly
            && index_type(self.schema, column, self.fit).is_some()
    }

    fn column(&self, view: View, column: &Column, row: &str) -> String {
        let Shown { mut value, misfit, .. } =
            shown(self.schema, column, row, (!view.is_exact).then_some(self.fit));
        if let Some(mut misfit) = misfit.filter(|_| !self.is_checked_beside(view, column)) {
            misfit.extend(column.filled_after.map(|after| format!(" AND {row}_seq > {after}")));
            value = refusing(&value, row, &misfit, &self.misfit_message(view, column));
        }
        if let Some(after) = column.filled_after {
            let message = format!(
                "column {} was added after this version of a row was copied: leave it out, or read again after \
                 `tidemark wait`, and at a later pin",
                column.name
            );
            value = refusing(
                &value,
                row,
                &format!("{row}_seq <= {after}{}", and_not_archived(self.schema, row)),
                &message,
            );
        }
        format!("{value} AS {}", ident(&column.name))
    }

    fn rows(&self, view: View) -> String {
        let Self { names, schema, fit, .. } = *self;
        let label = labels::carrying(&view.label(schema), fit);
        if view.is_pinned {
            return History { names, schema }.pinned_rows(&label);
        }
        let check = |column: &Column| {
            let misfit = shown(schema, column, "", Some(fit))
                .misfit
                .filter(|_| self.is_checked_beside(view, column))?;
            Some(format!(" AND NOT {}", refusal("", &misfit, &self.misfit_message(view, column))))
        };
        let condition = format!(
            "{}{} AND {label}",
            is_live(schema),
            schema.columns().filter_map(check).collect::<String>()
        );
        select_final(schema, &all_columns(schema), &qualified(names, &rows_table(schema)), &condition)
    }

    /// Whatever the profile says, a skip index must not uncover a replaced version.
    fn index_settings(&self) -> &'static str {
        match (indexes(self.schema, self.fit).is_empty(), self.dialect.skips_exactly) {
            (true, _) => "",
            (false, true) => ", use_skip_indexes_if_final = 1, use_skip_indexes_if_final_exact_mode = 1",
            (false, false) => ", use_skip_indexes_if_final = 0",
        }
    }

    /// It has the columns under their PostgreSQL names, and in that order.
    pub fn create(&self, view: View) -> Vec<String> {
        let Self { names, schema, .. } = *self;
        let mut columns: Vec<_> = schema.columns().filter(|column| column.attribute > 0).collect();
        columns.sort_by_key(|column| (column.attribute, column.is_shape));
        // If a column were named `live`, `live.size` would be read as a part of that column.
        let mut live = "live".to_owned();
        while columns.iter().any(|column| column.name.starts_with(&live) || column.field == live) {
            live.push('_');
        }
        let (name, row, is_main) =
            (everywhere(names, &view.name(&schema.stream)), format!("{live}."), view == View::MAIN);
        let create = format!(
            "CREATE OR REPLACE VIEW {name}{} AS (SELECT {}\nFROM ({}) AS {live}{}{}{})\nCOMMENT {}",
            ddl::security(names),
            list(columns.iter().map(|column| self.column(view, column, &row))),
            self.rows(view),
            schema.row_count().map_or(String::new(), |count| {
                format!(" ARRAY JOIN range(toUInt64(ifNull({row}{}, 1))) AS _x__repeat", ident(&count.field))
            }),
            view_settings(names),
            self.index_settings(),
            literal(
                &schema.serving.comment.clone().filter(|_| is_main).unwrap_or_else(|| view.label(schema))
            )
        );
        let comment = |column: &&Column| {
            let comment = schema.serving.comments.get(&column.field).filter(|_| is_main)?;
            Some(format!("COMMENT COLUMN {} {}", ident(&column.name), literal(comment)))
        };
        [create].into_iter().chain(ddl::alter(&name, columns.iter().filter_map(comment).collect())).collect()
    }
}
