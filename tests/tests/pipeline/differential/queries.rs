//! Queries whose answers are ids and numbers, which both servers print alike.

use fastrand::Rng;

use super::columns::{ALL, Ability};
use super::dialect::Dialect;

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Filter(&'static str),
    NotInNull,
    IsNull,
    /// Among values of a coarser type.
    InSubquery,
    Coalesce,
    Window(&'static str),
    Correlated,
    Order(&'static str),
    Group,
    Extreme(&'static str),
    /// SQL about `c` that gives a number.
    Aggregate(&'static str),
    Arithmetic(&'static str),
    Shifted(&'static str),
    Join(&'static str),
    OverNoRow,
    Rollup,
    Union,
}

pub const SHAPES: &[Shape] = &[
    Shape::Filter("="),
    Shape::Filter("<>"),
    Shape::Filter("IN"),
    Shape::Filter("NOT IN"),
    Shape::Filter("<"),
    Shape::Filter(">="),
    Shape::NotInNull,
    Shape::IsNull,
    Shape::InSubquery,
    Shape::Coalesce,
    Shape::Window("lag(c)"),
    Shape::Window("last_value(c)"),
    Shape::Correlated,
    Shape::Arithmetic("c % 3"),
    Shape::Order("ORDER BY c"),
    Shape::Order("ORDER BY c DESC"),
    Shape::Group,
    Shape::Extreme("min"),
    Shape::Extreme("max"),
    Shape::Aggregate("count(c)"),
    Shape::Aggregate("sum(c)"),
    Shape::Aggregate("avg(c)"),
    Shape::Arithmetic("c / 3"),
    Shape::Arithmetic("c * c"),
    Shape::Shifted("+ INTERVAL '1' HOUR"),
    Shape::Shifted("- INTERVAL '40' DAY"),
    Shape::Join("JOIN"),
    Shape::Join("LEFT JOIN"),
    Shape::Join("FULL JOIN"),
    Shape::OverNoRow,
    Shape::Rollup,
    Shape::Union,
];

/// The same seed gives the same query in either dialect.
pub struct Query<'a> {
    pub column: usize,
    pub shape: Shape,
    pub seed: u64,
    /// What `a` and `b` are read from.
    pub tables: &'a [String; 2],
    pub dialect: &'a Dialect<'a>,
}

impl Query<'_> {
    fn value(&self, table: &str, place: usize) -> String {
        let name =
            if ALL[place].is_unnested { format!("{table}.element") } else { format!("{table}.c{place}") };
        // PostgreSQL has no operator for a domain over an enum.
        if ALL[place].declared == "feeling" && !self.dialect.is_clickhouse() {
            format!("{name}::mood")
        } else {
            name
        }
    }

    fn from(&self, table: usize) -> String {
        let (name, alias) = (&self.tables[table], ["a", "b"][table]);
        let unnest = if self.dialect.is_clickhouse() { "arrayJoin" } else { "unnest" };
        match ALL[self.column].is_unnested {
            true => format!("(SELECT *, {unnest}(c{}) AS element FROM {name}) AS {alias}", self.column),
            false => format!("{name} AS {alias}"),
        }
    }

    fn constant(&self, place: usize, operation: &str, random: &mut Rng) -> Option<String> {
        let (column, side) = (&ALL[place], usize::from(self.dialect.is_clickhouse()));
        let constant = self.dialect.write(column, "constant", &random.choice(column.constants())?[side])?;
        self.dialect.write(column, operation, &constant)
    }

    fn comparison(&self, place: usize, operator: &str, random: &mut Rng) -> Option<String> {
        let operation = if matches!(operator, "<" | ">=") { "order" } else { "equality" };
        let left = self.dialect.write(&ALL[place], operation, &self.value("a", place))?;
        let mut constant = || self.constant(place, operation, random);
        let right = if operator.ends_with("IN") {
            format!("({}, {})", constant()?, constant()?)
        } else {
            constant()?
        };
        Some(format!("{left} {operator} {right}"))
    }

    /// On another column, of a type that needs no rule of its own, so that a difference has one cause.
    fn some_rows(&self, random: &mut Rng) -> String {
        let plain = (0..ALL.len()).filter(|place| ALL[*place].names.is_empty() && !ALL[*place].is_unnested);
        let (place, operator) =
            (random.choice(plain.collect::<Vec<_>>()).unwrap(), random.choice(["<>", "<", ">="]).unwrap());
        format!("(a.id % 2 = 0 OR {})", self.comparison(place, operator, random).unwrap())
    }

    /// What the view has for a sum of money or of intervals.
    fn as_number(&self, sum: String) -> String {
        match ALL[self.column].declared {
            "money" if !self.dialect.is_clickhouse() => format!("{sum}::numeric"),
            "interval" if !self.dialect.is_clickhouse() => format!(
                "(extract(year FROM {sum}) * 12 + extract(month FROM {sum})) * 2592000 + extract(epoch FROM {sum} - date_trunc('month', {sum}))"
            ),
            _ => sum,
        }
    }

    /// `None` if its column's type lacks the operation, or the manual says that it cannot be written.
    pub fn sql(&self) -> Option<String> {
        let (column, random) = (&ALL[self.column], &mut Rng::with_seed(self.seed));
        let (a, rows, value) = (self.from(0), self.some_rows(random), self.value("a", self.column));
        let write = |operation| self.dialect.write(column, operation, &value);
        let can = |ability| column.abilities.contains(&ability).then_some(());
        let ids = |condition: String| format!("SELECT id FROM {a} WHERE {condition} ORDER BY id");
        Some(match self.shape {
            Shape::Filter(operator) => {
                ids(format!("{rows} AND {}", self.comparison(self.column, operator, random)?))
            }
            Shape::NotInNull => {
                let list = write("c NOT IN (x, NULL)")?;
                ids(list.replace("(x,", &format!("({},", self.constant(self.column, "equality", random)?)))
            }
            Shape::IsNull => ids(write("c IS NULL")?),
            Shape::InSubquery => {
                let coarser = match column.declared {
                    "timestamp" => "CAST('2024-11-03' AS date)",
                    _ if column.names.contains(&"`numeric`") && can(Ability::Arithmetic).is_some() => {
                        "CAST(id AS numeric(9, 0))"
                    }
                    _ => return None,
                };
                let [left, right] =
                    [&value, coarser].map(|side| self.dialect.write(column, "subquery", side));
                ids(format!("{} IN (SELECT {} FROM {})", left?, right?, self.tables[1]))
            }
            Shape::Coalesce => {
                let either = column.names.contains(&"enum").then(|| write("coalesce(c, 'ok')"))??;
                format!("SELECT id FROM {a} ORDER BY {either}, id")
            }
            Shape::Window(function) => {
                // ClickHouse gives a column's zero only where that is NOT NULL.
                let operand = if function == "lag(c)" { "a.id" } else { &value };
                let call = (column.declared == "integer")
                    .then(|| self.dialect.write(column, function, operand))??;
                format!("SELECT id, {call} OVER (ORDER BY id) FROM {a} ORDER BY 1")
            }
            Shape::Correlated if column.declared == "integer" => {
                format!(
                    "SELECT id, (SELECT count(*) FROM {} WHERE {} = {value}) FROM {a} ORDER BY 1",
                    self.from(1),
                    self.value("b", self.column)
                )
            }
            Shape::Correlated => return None,
            Shape::Order(order) => {
                let is_own = order == "ORDER BY c" && self.dialect.rule(column, order).is_some();
                let operand = if is_own { value.clone() } else { write("order")? };
                format!(
                    "SELECT id FROM {a} WHERE {rows} {}, id",
                    self.dialect.write(column, order, &operand)?
                )
            }
            Shape::Group => format!(
                "SELECT min(id), count(*) FROM {a} WHERE {rows} GROUP BY {} ORDER BY 1, 2",
                write("equality")?
            ),
            Shape::Extreme(end) => {
                let operand = can(Ability::Extremes).and_then(|()| write("order"))?;
                ids(format!("{operand} = (SELECT {end}({operand}) FROM {a} WHERE {rows})"))
            }
            Shape::Aggregate(aggregate) => {
                let result = match aggregate {
                    "count(c)" => write(aggregate)?,
                    "sum(c)" => self.as_number(can(Ability::Sum).and_then(|()| write(aggregate))?),
                    _ if !column.is_bare || can(Ability::Sum).is_none() => return None,
                    _ if self.dialect.is_clickhouse() => format!("floor({})", write(aggregate)?),
                    // PostgreSQL would round the average of large numbers to a whole one.
                    _ => format!("floor(avg({value} + 0.0000000000))"),
                };
                format!("SELECT a.id % 3, {result} FROM {a} WHERE {rows} GROUP BY 1 ORDER BY 1")
            }
            Shape::Arithmetic(term) => {
                let term = can(Ability::Arithmetic).and_then(|()| write(term))?;
                let result =
                    if column.names.contains(&"`numeric`") { format!("trunc({term}, 6)") } else { term };
                format!("SELECT id, {result} FROM {a} WHERE {rows} ORDER BY 1, 2")
            }
            Shape::Shifted(shift) => {
                let constant =
                    can(Ability::Time).and_then(|()| self.constant(self.column, "order", random))?;
                ids(format!("{value} {shift} > {constant}"))
            }
            Shape::Join(join) => format!(
                "SELECT a.id, b.id FROM {a} {join} {} ON {} = {} ORDER BY 1, 2",
                self.from(1),
                write("equality")?,
                self.dialect.write(column, "equality", &self.value("b", self.column))?
            ),
            Shape::OverNoRow => {
                let greatest = can(Ability::Extremes).and_then(|()| write("order"))?;
                format!(
                    "SELECT count(*), sum(id), CASE WHEN max({greatest}) IS NULL THEN 1 ELSE 0 END FROM {a} WHERE id < 0"
                )
            }
            Shape::Rollup => {
                format!("SELECT id, count(*) FROM {a} WHERE {rows} GROUP BY ROLLUP (id) ORDER BY 1")
            }
            Shape::Union => {
                let other = self.dialect.write(column, "equality", &self.value("b", self.column))?;
                let both = format!(
                    "SELECT {} AS v FROM {a} UNION SELECT {other} AS v FROM {}",
                    write("equality")?,
                    self.from(1)
                );
                format!("SELECT count(*) FROM ({both}) AS united")
            }
        })
    }
}
