//! Changes of rows. None depends on the order of rows, which the twin need not share.

use super::model::{Column, Role, Table, Type};
use super::values::literal;
use super::{Dealer, Move};
use crate::ddl::step::{Actor, Step};

pub const MOVES: &[(usize, Move)] =
    &[(18, insert), (12, update), (6, delete), (3, change_key), (2, transaction), (3, change_joined_table)];

pub fn insert(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let mut sql = insertion(dealer, table, &table.sql(), None) + " RETURNING *";
    if table.key().any(|column| column.role == Role::Identity) && dealer.random.bool() {
        sql += "; SELECT lastval()";
    }
    dealer.say(Actor::Writer, sql);
    Some(())
}

/// `given` is a column's name, and its value in every row.
pub fn insertion(dealer: &mut Dealer, table: &Table, into: &str, given: Option<(&str, &str)>) -> String {
    let given = |column: &Column| given.filter(|(name, _)| *name == column.name).map(|(_, it)| it.to_owned());
    let writable = table.columns.iter().filter(|it| !matches!(it.role, Role::Identity | Role::Generated));
    let columns: Vec<_> =
        writable.filter(|it| it.not_null || given(it).is_some() || !dealer.one_in(4)).collect();
    if columns.is_empty() {
        return format!("INSERT INTO {into} DEFAULT VALUES");
    }
    let count = dealer.random.usize(1..=3);
    let mut row = || {
        let values =
            columns.iter().map(|column| given(column).unwrap_or_else(|| dealer.value(table, column)));
        format!("({})", values.collect::<Vec<_>>().join(", "))
    };
    let rows: Vec<_> = (0..count).map(|_| row()).collect();
    let names: Vec<_> = columns.iter().map(|column| column.sql()).collect();
    let conflict = match dealer.random.u32(..8) {
        0 => String::new(),
        // An upsert respells a key that is equal and reads otherwise.
        1..4 if count == 1 && !table.is_keyless => {
            let key: Vec<_> = table.key().map(Column::sql).collect();
            let sets: Vec<_> = names.iter().map(|name| format!("{name} = excluded.{name}")).collect();
            format!(" ON CONFLICT ({}) DO UPDATE SET {}", key.join(", "), sets.join(", "))
        }
        _ => " ON CONFLICT DO NOTHING".to_owned(),
    };
    format!("INSERT INTO {into} ({}) VALUES {}{conflict}", names.join(", "), rows.join(", "))
}

/// A condition on the key that some of the rows meet.
pub fn some_rows(dealer: &mut Dealer, table: &Table) -> String {
    let key: Vec<_> = table.key().map(Column::sql).collect();
    let shares = dealer.random.u32(2..=3);
    format!("abs(hashtext(ROW({})::text)) % {shares} = {}", key.join(", "), dealer.random.u32(..shares))
}

fn updating(dealer: &mut Dealer, table: &Table) -> Option<String> {
    let place = dealer.place(&table.columns, |column| !column.is_key() && column.role != Role::Generated)?;
    let column = &table.columns[place];
    let (value, rows) = (dealer.value(table, column), some_rows(dealer, table));
    Some(format!("UPDATE {} SET {} = {value} WHERE {rows} RETURNING *", table.sql(), column.sql()))
}

fn deletion(dealer: &mut Dealer, table: &Table) -> String {
    format!("DELETE FROM {} WHERE {} RETURNING *", table.sql(), some_rows(dealer, table))
}

pub fn any_write(dealer: &mut Dealer, table: &Table) -> String {
    match dealer.random.u32(..3) {
        0 => insertion(dealer, table, &table.sql(), None),
        1 => deletion(dealer, table),
        _ => updating(dealer, table).unwrap_or_else(|| deletion(dealer, table)),
    }
}

fn update(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    updating(dealer, table).map(|sql| dealer.say(Actor::Writer, sql))
}

fn delete(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let sql = deletion(dealer, table);
    dealer.say(Actor::Writer, sql);
    Some(())
}

fn change_key(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let column = &table.columns[dealer.place(&table.columns, Column::is_key)?];
    let key = format!("ROW({})::text", table.key().map(Column::sql).collect::<Vec<_>>().join(", "));
    let (name, value, end) = (table.sql(), dealer.value(table, column), dealer.pick(&["min", "max"]));
    let row = format!("{key} = (SELECT {end}({key}) FROM {name})");
    dealer
        .say(Actor::Writer, format!("UPDATE {name} SET {} = {value} WHERE {row} RETURNING *", column.sql()));
    Some(())
}

fn transaction(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let [first, second] = [(); 2].map(|()| any_write(dealer, table));
    let end = dealer.pick(&["COMMIT", "ROLLBACK", "ROLLBACK TO halfway; COMMIT"]);
    dealer.say(Actor::Writer, format!("BEGIN; {first}; SAVEPOINT halfway; {second}; {end}"));
    Some(())
}

fn change_joined_table(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let (joined, id) = (table.view.as_ref()?.joined.as_ref()?, dealer.random.u32(1..=3));
    let sql = match dealer.random.u32(..4) {
        0 => format!("UPDATE {joined} SET shown = NOT shown WHERE id = {id}"),
        1 => format!("UPDATE {joined} SET label = label || '+' WHERE id = {id}"),
        2 => format!("DELETE FROM {joined} WHERE id = {id}"),
        _ => format!("INSERT INTO {joined} VALUES ({id}) ON CONFLICT DO NOTHING"),
    };
    dealer.say(Actor::Writer, sql);
    Some(())
}

/// The row is parked, and must be let go once it is corrected or deleted.
pub fn write_unholdable_value(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let unholdable = |column: &Column| match column.kind {
        Type::Builtin(builtin) if matches!(column.role, Role::Key | Role::Plain) => builtin.unholdable,
        _ => None,
    };
    let column = &table.columns[dealer.place(&table.columns, |column| unholdable(column).is_some())?];
    let (name, bad) = (table.sql(), literal(unholdable(column)?));
    let sql = insertion(dealer, table, &name, Some((&column.name, &bad)));
    dealer.say(Actor::Writer, sql);
    dealer.steps.push(Step::Check);
    let correction = match column.is_key() || dealer.random.bool() {
        true => format!("DELETE FROM {name}"),
        false => format!("UPDATE {name} SET {} = {}", column.sql(), dealer.value(table, column)),
    };
    dealer.say(Actor::Writer, format!("{correction} WHERE {} = {bad}", column.sql()));
    Some(())
}
