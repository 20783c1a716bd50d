//! Migrations of columns and keys.

use super::model::{Column, Role, Shape, Table, Type};
use super::values::literal;
use super::{Dealer, Move, writes};
use crate::ddl::step::identifier;

pub const MOVES: &[(usize, Move)] = &[
    (8, add),
    (1, add_generated),
    (1, change_expression),
    (5, drop),
    (4, rename),
    (1, swap_names),
    (8, widen),
    (2, retype),
    (1, rewrite_values),
    (3, change_nullability),
    (1, change_default),
    (1, extend_key),
    (2, writes::write_unholdable_value),
];

const MAX_COLUMNS: usize = 9;
const PLAIN_NAMES: &[&str] = &["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"];
const ODD_NAMES: &[&str] = &["a b", "A", "Größe", "select", "_seq", "_deleted", "x.y", "1st", "q\"`'"];

/// Migrations often use a name again, so half of the time it is the one that was last set free.
pub fn free_name(dealer: &mut Dealer, table: &Table) -> String {
    loop {
        let name = match table.former_names.last() {
            Some(name) if dealer.random.bool() => name,
            _ if dealer.one_in(6) => dealer.pick(ODD_NAMES),
            _ => dealer.pick(PLAIN_NAMES),
        };
        if table.columns.iter().all(|column| column.name != name) {
            return name.to_owned();
        }
    }
}

fn alter(table: &Table, column: &Column, change: &str) -> String {
    format!("ALTER TABLE {} ALTER {} {change}", table.sql(), column.sql())
}

fn add(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    (table.columns.len() < MAX_COLUMNS).then_some(())?;
    let mut column = Column::new(&free_name(dealer, table), dealer.any_type(table), Role::Plain);
    let mut definition = dealer.type_sql(table, &column.kind);
    if dealer.random.bool() {
        column.not_null = dealer.random.bool();
        let constraint = if column.not_null { " NOT NULL" } else { "" };
        definition += &format!("{constraint} DEFAULT {}", literal(&dealer.text(table, &column.kind)));
    }
    dealer.migrate(format!("ALTER TABLE {} ADD {} {definition}", table.sql(), column.sql()));
    if dealer.one_in(4) {
        dealer.migrate(alter(table, &column, "DROP DEFAULT"));
        dealer.perhaps_atomically(2);
    }
    table.columns.push(column);
    Some(())
}

fn expression(dealer: &mut Dealer, table: &Table) -> Option<String> {
    let input = &table.columns[dealer.place(&table.columns, |column| column.role != Role::Generated)?];
    Some(format!("(num_nulls({}) + {})", input.sql(), dealer.random.u32(..100)))
}

fn add_generated(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    (table.columns.len() < MAX_COLUMNS).then_some(())?;
    let column = Column::new(&free_name(dealer, table), dealer.named_type("integer"), Role::Generated);
    // PostgreSQL takes VIRTUAL from 18 on.
    let (expression, storage) = (expression(dealer, table)?, dealer.pick(&["STORED", "STORED", "VIRTUAL"]));
    let definition = format!("{} integer GENERATED ALWAYS AS {expression} {storage}", column.sql());
    dealer.migrate(format!("ALTER TABLE {} ADD {definition}", table.sql()));
    table.columns.push(column);
    Some(())
}

fn change_expression(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let column = &table.columns[dealer.place(&table.columns, |column| column.role == Role::Generated)?];
    let change = format!("SET EXPRESSION AS {}", expression(dealer, table)?);
    dealer.migrate(alter(table, column, &change));
    Some(())
}

fn drop(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place = dealer.place(&table.columns, |column| !column.is_key() && !column.is_viewed)?;
    let column = table.columns.remove(place);
    let sql = format!("ALTER TABLE {} DROP {}", table.sql(), column.sql());
    if matches!(column.role, Role::Marker | Role::DeletedAt) {
        dealer.disrupt(sql);
    } else {
        dealer.migrate(sql);
        table.former_names.push(column.name);
    }
    Some(())
}

fn rename_to(dealer: &mut Dealer, table: &mut Table, place: usize, name: String) -> String {
    let (old, new) = (table.columns[place].sql(), identifier(&name));
    dealer.disrupt(format!("ALTER TABLE {} RENAME {old} TO {new}", table.sql()));
    std::mem::replace(&mut table.columns[place].name, name)
}

fn rename(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place = dealer.place(&table.columns, |column| !column.is_viewed)?;
    // The file names a marker, so no other column ever takes its name.
    if matches!(table.columns[place].role, Role::Marker | Role::DeletedAt) {
        let name = dealer.new_name("marker");
        rename_to(dealer, table, place, name);
    } else {
        let name = free_name(dealer, table);
        let former = rename_to(dealer, table, place, name);
        table.former_names.push(former);
    }
    Some(())
}

fn swap_names(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let first = dealer.place(&table.columns, Column::is_free)?;
    let second = dealer.place(&table.columns, |it| it.is_free() && it.name != table.columns[first].name)?;
    let mut name = "swapping".to_owned();
    for place in [first, second, first] {
        name = rename_to(dealer, table, place, name);
    }
    dealer.perhaps_atomically(3);
    Some(())
}

fn change_type(dealer: &mut Dealer, table: &mut Table, place: usize, kind: Type, from: &str) -> String {
    let (column, name) = (&table.columns[place], dealer.type_sql(table, &kind));
    let sql = alter(
        table,
        column,
        &format!("DROP DEFAULT, ALTER {} TYPE {name} USING {from}::{name}", column.sql()),
    );
    table.columns[place].kind = kind;
    sql
}

fn widen(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place =
        dealer.place(&table.columns, |it| matches!(it.role, Role::Plain | Role::Key) && !it.is_viewed)?;
    let column = table.columns[place].clone();
    let kind = wider(dealer, table, &column.kind)?;
    let sql = change_type(dealer, table, place, kind, &column.sql());
    if column.is_key() {
        dealer.disrupt(sql)
    } else {
        dealer.migrate(sql)
    }
    Some(())
}

fn wider(dealer: &mut Dealer, table: &Table, kind: &Type) -> Option<Type> {
    match kind {
        Type::Builtin(builtin) => dealer.random.choice(builtin.wider).map(|name| dealer.named_type(name)),
        Type::Array(element) => Some(Type::Array(Box::new(wider(dealer, table, element)?))),
        Type::Own(place) => match &table.own_types[*place].shape {
            Shape::Domain(base) => Some(base.clone()),
            Shape::Enum(_) | Shape::Composite(_) => Some(dealer.named_type("text")),
        },
    }
}

/// Archived rows have no value under an unrelated type, nor for a new key.
fn retype(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    (!table.archives).then_some(())?;
    let place =
        dealer.place(&table.columns, |it| matches!(it.role, Role::Plain | Role::Key) && !it.is_viewed)?;
    let (kind, from) = if table.columns[place].is_key() || dealer.one_in(4) {
        (dealer.named_type("text"), table.columns[place].sql())
    } else {
        let kind = dealer.any_type(table);
        let value = literal(&dealer.text(table, &kind));
        (kind, value)
    };
    let sql = change_type(dealer, table, place, kind, &from);
    dealer.disrupt(sql);
    Some(())
}

/// The type stays, and no trigger fires.
fn rewrite_values(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place = dealer.place(&table.columns, Column::is_free)?;
    let kind = table.columns[place].kind.clone();
    let value = literal(&dealer.text(table, &kind));
    let sql = change_type(dealer, table, place, kind, &value);
    dealer.migrate(sql);
    Some(())
}

fn change_nullability(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place = dealer.place(&table.columns, |column| column.role == Role::Plain)?;
    table.columns[place].not_null ^= true;
    let column = &table.columns[place];
    if column.not_null {
        let (name, value) = (column.sql(), dealer.value(table, column));
        dealer.migrate(format!("UPDATE {} SET {name} = {value} WHERE num_nulls({name}) = 1", table.sql()));
    }
    dealer.migrate(alter(table, column, if column.not_null { "SET NOT NULL" } else { "DROP NOT NULL" }));
    Some(())
}

fn change_default(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let column = &table.columns[dealer.place(&table.columns, |column| column.role == Role::Plain)?];
    let change = format!("SET DEFAULT {}", dealer.value(table, column));
    dealer.migrate(alter(table, column, &change));
    Some(())
}

fn extend_key(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    (table.view.is_none() && !table.archives && table.columns.len() < MAX_COLUMNS).then_some(())?;
    table.is_keyless = false;
    let column = Column::new(&free_name(dealer, table), dealer.key_type(table), Role::Key);
    let (kind, default) = (dealer.type_sql(table, &column.kind), dealer.value(table, &column));
    let addition = format!("ADD {} {kind} NOT NULL DEFAULT {default}", column.sql());
    table.columns.push(column);
    let key = table.key().map(Column::sql).collect::<Vec<_>>().join(", ");
    let (name, constraint) = (table.sql(), format!("CONSTRAINT {}_key", table.family));
    dealer.disrupt(format!(
        "ALTER TABLE {name} {addition}, DROP {constraint}, ADD {constraint} PRIMARY KEY ({key})"
    ));
    Some(())
}
