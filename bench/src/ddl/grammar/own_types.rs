//! Enums, domains, composite types and extensions.

use super::model::{OwnType, Shape, TYPE_SCHEMAS, Table, Type};
use super::values::literal;
use super::{Dealer, Move};
use crate::ddl::step::{Actor, identifier};

pub const MOVES: &[(usize, Move)] = &[
    (3, add_label),
    (4, rename_label),
    (3, rename),
    (2, move_to_another_schema),
    (2, alter_domain),
    (3, alter_fields),
    (1, move_extension),
];

const LABELS: &[&str] = &["new", "paid", "sent", "lost", "done", "New", "on hold", "it's", "é", "1", "NULL"];
/// Names that other types have, in another schema or in another database.
const BORROWED_NAMES: &[&str] = &["vector", "vector", "citext", "uuid", "date", "int4", "bytea", "Odd Type"];

fn type_name(dealer: &mut Dealer, table: &Table) -> String {
    match dealer.one_in(6) {
        true => dealer.pick(BORROWED_NAMES).to_owned(),
        false => dealer.new_name(&format!("{}_type", table.family)),
    }
}

/// One of the table's own types, so that they nest, or else a simple one.
fn part(dealer: &mut Dealer, table: &Table) -> Type {
    match dealer.place(&table.own_types, |_| true) {
        Some(place) if dealer.one_in(3) => Type::Own(place),
        _ => dealer.simple_type(),
    }
}

pub fn create(dealer: &mut Dealer, table: &mut Table) -> Type {
    let (noun, definition, shape) = match dealer.random.u32(..4) {
        0 | 1 => {
            let labels = dealer.random.choose_multiple(LABELS.iter().copied(), 4);
            let list: Vec<_> = labels.iter().map(|label| literal(label)).collect();
            ("TYPE", format!("ENUM ({})", list.join(", ")), Shape::Enum(labels))
        }
        2 => {
            let base = part(dealer, table);
            let mut definition = dealer.type_sql(table, &base);
            if dealer.random.bool() {
                definition += &format!(" DEFAULT {}", literal(&dealer.text(table, &base)));
            }
            ("DOMAIN", definition, Shape::Domain(base))
        }
        _ => {
            let fields = ["x", "y"].map(|name| (name.to_owned(), part(dealer, table)));
            let list =
                fields.each_ref().map(|(name, kind)| format!("{name} {}", dealer.type_sql(table, kind)));
            ("TYPE", format!("({})", list.join(", ")), Shape::Composite(fields.into()))
        }
    };
    let own = OwnType { schema: dealer.pick(TYPE_SCHEMAS), name: type_name(dealer, table), shape };
    dealer.migrate(format!("CREATE {noun} {} AS {definition}", own.sql()));
    table.own_types.push(own);
    Type::Own(table.own_types.len() - 1)
}

/// An enum's name, its labels, and a label that it lacks.
fn an_enum<'a>(
    dealer: &mut Dealer,
    table: &'a mut Table,
) -> Option<(String, &'a mut Vec<&'static str>, usize)> {
    let place = dealer.place(&table.own_types, |it| matches!(it.shape, Shape::Enum(_)))?;
    let name = table.own_types[place].sql();
    let Shape::Enum(labels) = &mut table.own_types[place].shape else { return None };
    let unused = dealer.place(LABELS, |label| !labels.contains(label))?;
    Some((name, labels, unused))
}

fn add(dealer: &mut Dealer, name: &str, labels: &mut Vec<&'static str>, label: &'static str) {
    let neighbour = literal(dealer.pick(labels));
    let position =
        dealer.pick(&[String::new(), format!(" BEFORE {neighbour}"), format!(" AFTER {neighbour}")]);
    dealer.migrate(format!("ALTER TYPE {name} ADD VALUE {}{position}", literal(label)));
    labels.push(label);
}

fn add_label(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let (name, labels, unused) = an_enum(dealer, table)?;
    add(dealer, &name, labels, LABELS[unused]);
    Some(())
}

fn rename_label(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let (name, labels, unused) = an_enum(dealer, table)?;
    let place = dealer.random.usize(..labels.len());
    let former = std::mem::replace(&mut labels[place], LABELS[unused]);
    dealer.migrate(format!(
        "ALTER TYPE {name} RENAME VALUE {} TO {}",
        literal(former),
        literal(labels[place])
    ));
    if dealer.random.bool() {
        add(dealer, &name, labels, former);
        dealer.perhaps_atomically(2);
    }
    Some(())
}

fn rename(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let (place, name) = (dealer.place(&table.own_types, |_| true)?, type_name(dealer, table));
    dealer.migrate(format!("ALTER TYPE {} RENAME TO {}", table.own_types[place].sql(), identifier(&name)));
    table.own_types[place].name = name;
    Some(())
}

fn move_to_another_schema(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let schema = dealer.pick(TYPE_SCHEMAS);
    let place = dealer.place(&table.own_types, |it| it.schema != schema)?;
    dealer.migrate(format!("ALTER TYPE {} SET SCHEMA {schema}", table.own_types[place].sql()));
    table.own_types[place].schema = schema;
    Some(())
}

fn alter_domain(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place = dealer.place(&table.own_types, |it| matches!(it.shape, Shape::Domain(_)))?;
    let value = literal(&dealer.text(table, &Type::Own(place)));
    let change = dealer.pick(&[
        format!("SET DEFAULT {value}"),
        // Rows that it would refuse stay, and must still be copied.
        format!("ADD CHECK (VALUE::text <> {value}) NOT VALID"),
        "DROP DEFAULT".to_owned(),
        "SET NOT NULL".to_owned(),
        "DROP NOT NULL".to_owned(),
    ]);
    dealer.migrate(format!("ALTER DOMAIN {} {change}", table.own_types[place].sql()));
    Some(())
}

fn alter_fields(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place = dealer.place(&table.own_types, |it| matches!(it.shape, Shape::Composite(_)))?;
    let Shape::Composite(mut fields) = table.own_types[place].shape.clone() else { return None };
    let (field, name) = (dealer.random.usize(..fields.len()), dealer.new_name("field"));
    let mut changes = Vec::new();
    if dealer.one_in(4) {
        changes.push(format!("RENAME ATTRIBUTE {} TO {name}", fields[field].0));
        fields[field].0 = name;
    } else {
        if fields.len() > 1 && dealer.random.bool() {
            changes.push(format!("DROP ATTRIBUTE {}", fields.remove(field).0));
        }
        if changes.is_empty() || dealer.random.bool() {
            let kind = dealer.simple_type();
            changes.push(format!("ADD ATTRIBUTE {name} {}", dealer.type_sql(table, &kind)));
            fields.push((name, kind));
        }
    }
    // Dropping a field of a key can make two keys equal, which PostgreSQL does not notice.
    let drops = changes[0].starts_with("DROP");
    (!drops || !table.key().any(|column| holds(table, &column.kind, place))).then_some(())?;
    dealer.migrate(format!("ALTER TYPE {} {}", table.own_types[place].sql(), changes.join(", ")));
    table.own_types[place].shape = Shape::Composite(fields);
    Some(())
}

fn holds(table: &Table, kind: &Type, own: usize) -> bool {
    match kind {
        Type::Builtin(_) => false,
        Type::Array(element) => holds(table, element, own),
        Type::Own(place) if *place == own => true,
        Type::Own(place) => match &table.own_types[*place].shape {
            Shape::Enum(_) => false,
            Shape::Domain(base) => holds(table, base, own),
            Shape::Composite(fields) => fields.iter().any(|(_, field)| holds(table, field, own)),
        },
    }
}

fn move_extension(dealer: &mut Dealer, _: &mut Table) -> Option<()> {
    let (extension, schema) =
        (*dealer.random.choice(dealer.model.extensions.keys())?, dealer.pick(TYPE_SCHEMAS));
    dealer.say(Actor::Dba, format!("ALTER EXTENSION {extension} SET SCHEMA {schema}"));
    dealer.model.extensions.insert(extension, schema);
    Some(())
}
