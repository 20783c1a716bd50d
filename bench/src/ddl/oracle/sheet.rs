//! Rows from either server in one notation, and their comparison.

use std::collections::BTreeMap;

pub struct Heading {
    /// The present name, and then former ones that will do for now.
    pub names: Vec<String>,
    pub clickhouse_type: String,
}

pub struct Sheet {
    pub headings: Vec<Heading>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Debug, PartialEq)]
pub enum Likeness {
    Equal,
    /// Equal but for the names of renamed columns.
    UnderFormerNames(String),
    Different(String),
}

pub fn scalar(value: Option<&[u8]>) -> String {
    value.map_or("NULL".to_owned(), |bytes| format!("'{}'", bytes.escape_ascii()))
}

pub fn list(cells: &[String]) -> String {
    format!("[{}]", cells.join(", "))
}

impl Sheet {
    pub fn compare(&self, copy: &Sheet) -> Likeness {
        let mut namings = vec![Vec::new()];
        for heading in &self.headings {
            let extended = |naming: &Vec<_>| {
                let unused = heading.names.iter().filter(|name| !naming.contains(name));
                unused.map(|name| [&naming[..], &[name]].concat()).collect::<Vec<_>>()
            };
            namings = namings.iter().flat_map(extended).collect();
        }
        // The first naming has the present names.
        match self.difference(&namings[0], copy) {
            None => Likeness::Equal,
            Some(how) if namings[1..].iter().any(|naming| self.difference(naming, copy).is_none()) => {
                Likeness::UnderFormerNames(how)
            }
            Some(how) => Likeness::Different(how),
        }
    }

    fn difference(&self, names: &[&String], copy: &Sheet) -> Option<String> {
        let shown: Vec<_> = copy.headings.iter().map(|heading| &heading.names[0]).collect();
        let places: Vec<_> = names.iter().filter_map(|name| shown.iter().position(|it| it == name)).collect();
        if places.len() != names.len() || shown.len() != names.len() {
            return Some(format!("the view has the columns {shown:?}, and should have {names:?}"));
        }
        for (heading, &place) in self.headings.iter().zip(&places) {
            let (wanted, found) = (&heading.clickhouse_type, &copy.headings[place].clickhouse_type);
            if wanted != found {
                return Some(format!("column {:?} is {found}, and should be {wanted}", shown[place]));
            }
        }
        let mut surplus = BTreeMap::<Vec<&str>, i64>::new();
        for row in &self.rows {
            *surplus.entry(row.iter().map(String::as_str).collect()).or_default() += 1;
        }
        for row in &copy.rows {
            *surplus.entry(places.iter().map(|&place| row[place].as_str()).collect()).or_default() -= 1;
        }
        let example = |side: &str, sign: i64| {
            let mut rows = surplus.iter().filter(|(_, count)| count.signum() == sign);
            let first = rows.next()?.0.join(", ");
            Some(format!("\nonly {side} has ({first}), and {} more", rows.count()))
        };
        let examples: String =
            [example("PostgreSQL", 1), example("the view", -1)].into_iter().flatten().collect();
        (!examples.is_empty()).then(|| format!("rows of {names:?} differ{examples}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each heading is its names, with `|` between them.
    fn sheet(headings: &[&str], rows: &[&[&str]]) -> Sheet {
        let heading = |names: &&str| Heading {
            names: names.split('|').map(str::to_owned).collect(),
            clickhouse_type: "String".to_owned(),
        };
        let rows = rows.iter().map(|row| row.iter().map(|cell| cell.to_string()).collect());
        Sheet { headings: headings.iter().map(heading).collect(), rows: rows.collect() }
    }

    #[test]
    fn only_the_order_of_rows_and_columns_may_differ() {
        let source = sheet(&["k", "a"], &[&["1", "x"], &["2", "y"]]);
        assert_eq!(source.compare(&sheet(&["a", "k"], &[&["y", "2"], &["x", "1"]])), Likeness::Equal);
        let mut retyped = sheet(&["k", "a"], &[&["1", "x"], &["2", "y"]]);
        retyped.headings[0].clickhouse_type = "Int64".to_owned();
        for copy in [
            retyped,
            sheet(&["k", "a"], &[&["1", "x"]]),
            sheet(&["k", "a"], &[&["1", "y"], &["2", "x"]]),
            sheet(&["k", "a"], &[&["1", "x"], &["2", "y"], &["2", "y"]]),
            sheet(&["k"], &[&["1"], &["2"]]),
            sheet(&["k", "a", "b"], &[&["1", "x", ""], &["2", "y", ""]]),
        ] {
            assert!(matches!(source.compare(&copy), Likeness::Different(_)), "{:?}", copy.rows);
        }
    }

    #[test]
    fn a_former_name_must_show_the_renamed_columns_values() {
        let swapped = sheet(&["b|a", "a|b"], &[&["1", "2"]]);
        assert_eq!(swapped.compare(&sheet(&["a", "b"], &[&["2", "1"]])), Likeness::Equal);
        assert!(matches!(
            swapped.compare(&sheet(&["a", "b"], &[&["1", "2"]])),
            Likeness::UnderFormerNames(_)
        ));
        assert!(matches!(swapped.compare(&sheet(&["a", "b"], &[&["1", "1"]])), Likeness::Different(_)));
    }

    #[test]
    fn null_is_no_text() {
        assert_ne!(scalar(None), scalar(Some(b"NULL")));
        assert_ne!(list(&[scalar(Some(b"a', 'b"))]), list(&[scalar(Some(b"a")), scalar(Some(b"b"))]));
    }
}
