//! Migrations of partitions.

use super::model::{Partition, Table};
use super::{Dealer, Move, writes};
use crate::ddl::step::{Actor, Step};

pub const MOVES: &[(usize, Move)] =
    &[(3, add), (4, attach), (3, detach), (2, drop), (3, rename), (2, truncate), (3, write_directly)];

fn new_partition(dealer: &mut Dealer, table: &Table) -> Partition {
    let name = dealer.new_name(&format!("{}_part", table.family));
    Partition { name, value: dealer.serial, is_attached: true }
}

pub fn create(dealer: &mut Dealer, table: &mut Table) {
    let partition = new_partition(dealer, table);
    let Partition { name, value, .. } = &partition;
    let mut sql = format!("CREATE TABLE public.{name} PARTITION OF {} FOR VALUES IN ({value})", table.sql());
    if dealer.one_in(5) {
        let column = table.columns[0].sql();
        sql += &format!(
            " PARTITION BY LIST ({column}); CREATE TABLE public.{name}_leaf PARTITION OF public.{name} DEFAULT"
        );
    }
    dealer.migrate(sql);
    table.partitions.push(partition);
}

fn add(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    (!table.partitions.is_empty()).then(|| create(dealer, table))
}

fn insertion(dealer: &mut Dealer, table: &Table, partition: &Partition) -> String {
    let (into, value) = (format!("public.{}", partition.name), partition.value.to_string());
    writes::insertion(dealer, table, &into, Some((&table.columns[0].name, &value)))
}

/// One that was detached or a new one, with rows that no trigger has seen.
fn attach(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    table.partitions.first()?;
    let mut partition = match dealer.place(&table.partitions, |it| !it.is_attached) {
        // An archived row would keep a label that its twin in the partition has since lost.
        Some(place) if dealer.random.bool() && (!table.archives || table.own_types.is_empty()) => {
            table.partitions.remove(place)
        }
        _ => {
            let partition = new_partition(dealer, table);
            dealer.migrate(format!(
                "CREATE TABLE public.{} (LIKE {} INCLUDING ALL)",
                partition.name,
                table.sql()
            ));
            partition
        }
    };
    let rows = insertion(dealer, table, &partition);
    dealer.say(Actor::Writer, rows);
    let Partition { name, value, .. } = &partition;
    dealer.migrate(format!(
        "ALTER TABLE {} ATTACH PARTITION public.{name} FOR VALUES IN ({value})",
        table.sql()
    ));
    dealer.steps.extend(table.archives.then_some(Step::Check));
    partition.is_attached = true;
    table.partitions.push(partition);
    Some(())
}

fn attached(dealer: &mut Dealer, table: &Table) -> Option<usize> {
    dealer.place(&table.partitions, |it| it.is_attached)
}

/// One stays, to take writes.
fn dispensable(dealer: &mut Dealer, table: &Table) -> Option<usize> {
    table.partitions.iter().filter(|it| it.is_attached).nth(1)?;
    dealer.steps.extend(table.archives.then_some(Step::Check));
    attached(dealer, table)
}

fn detach(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let (place, manner) = (dispensable(dealer, table)?, dealer.pick(&["", "", " CONCURRENTLY"]));
    let name = &table.partitions[place].name;
    dealer.migrate(format!("ALTER TABLE {} DETACH PARTITION public.{name}{manner}", table.sql()));
    table.partitions[place].is_attached = false;
    Some(())
}

fn drop(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place = dispensable(dealer, table)?;
    dealer.migrate(format!("DROP TABLE public.{}", table.partitions.remove(place).name));
    Some(())
}

fn rename(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let (place, name) = (attached(dealer, table)?, new_partition(dealer, table).name);
    dealer.migrate(format!("ALTER TABLE public.{} RENAME TO {name}", table.partitions[place].name));
    table.partitions[place].name = name;
    Some(())
}

fn truncate(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place = attached(dealer, table)?;
    dealer.migrate(format!("TRUNCATE public.{}", table.partitions[place].name));
    Some(())
}

fn write_directly(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let place = dealer.place(&table.partitions, |_| true)?;
    let sql = insertion(dealer, table, &table.partitions[place]);
    dealer.say(Actor::Writer, sql);
    Some(())
}
