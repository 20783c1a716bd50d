//! Decodes ClickHouse's `RowBinaryWithNamesAndTypes`, so that no value passes through its formatting.

use anyhow::{Context, Result, bail};

use super::sheet::{Heading, Sheet, list, scalar};

pub fn decode(bytes: &[u8]) -> Result<Sheet> {
    let mut input = Input(bytes);
    let width = input.length()?;
    let mut texts = || -> Result<Vec<String>> {
        (0..width).map(|_| Ok(String::from_utf8(input.string()?.to_vec())?)).collect()
    };
    let (names, types) = (texts()?, texts()?);
    let mut rows = Vec::new();
    while !input.0.is_empty() {
        rows.push(types.iter().map(|it| input.cell(it)).collect::<Result<_>>()?);
    }
    let heading =
        |(name, it): (String, &String)| Heading { names: vec![name], clickhouse_type: not_null(it) };
    Ok(Sheet { headings: names.into_iter().zip(&types).map(heading).collect(), rows })
}

fn inside<'a>(wrapper: &str, clickhouse_type: &'a str) -> Option<&'a str> {
    clickhouse_type.strip_prefix(wrapper)?.strip_prefix('(')?.strip_suffix(')')
}

fn not_null(clickhouse_type: &str) -> String {
    match inside("Array", clickhouse_type) {
        Some(element) => format!("Array({})", not_null(element)),
        None => inside("Nullable", clickhouse_type).unwrap_or(clickhouse_type).to_owned(),
    }
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).context("ClickHouse's answer ends early")
    }

    /// LEB128.
    fn length(&mut self) -> Result<usize> {
        let byte = usize::from(self.take(1)?[0]);
        Ok(if byte < 0x80 { byte } else { (byte - 0x80) + (self.length()? << 7) })
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.length()?;
        self.take(length)
    }

    /// The grammar deals no number beyond 128 bits, so one is shown as its bytes, and equals nothing.
    fn integer(&mut self, width: usize) -> Result<String> {
        let stored = self.take(width)?;
        let sign = if stored[width - 1] < 0x80 { 0 } else { 0xff };
        let number = i128::from_le_bytes(std::array::from_fn(|place| *stored.get(place).unwrap_or(&sign)));
        let fits = stored.iter().skip(16).all(|byte| *byte == sign) && (number < 0) == (sign != 0);
        Ok(if fits { number.to_string() } else { format!("{stored:?}") })
    }

    fn cell(&mut self, clickhouse_type: &str) -> Result<String> {
        if let Some(inner) = inside("Nullable", clickhouse_type) {
            return if self.take(1)? == [0] { self.cell(inner) } else { Ok(scalar(None)) };
        }
        if let Some(element) = inside("Array", clickhouse_type) {
            return Ok(list(&(0..self.length()?).map(|_| self.cell(element)).collect::<Result<Vec<_>>>()?));
        }
        let text = match clickhouse_type.split(['(', ',']).collect::<Vec<_>>()[..] {
            ["String"] => return Ok(scalar(Some(self.string()?))),
            ["UUID"] => {
                let mut half = || anyhow::Ok(u64::from_le_bytes(self.take(8)?.try_into()?));
                format!("{:016x}{:016x}", half()?, half()?)
            }
            ["Bool"] => self.integer(1)?,
            ["Int16"] => self.integer(2)?,
            ["Int32" | "Float32" | "Date32"] => self.integer(4)?,
            ["Int64" | "Float64" | "Time64" | "DateTime64", ..] => self.integer(8)?,
            ["Decimal", precision, _] => self.integer(match precision.parse::<u8>()? {
                ..=9 => 4,
                10..=18 => 8,
                19..=38 => 16,
                _ => 32,
            })?,
            _ => bail!("docs/types.md does not have the type {clickhouse_type}"),
        };
        Ok(scalar(Some(text.as_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_the_integers_and_bytes_that_are_stored() {
        let header = b"\x02\x01a\x01b\x0dDecimal(9, 2)\x17Array(Nullable(String))";
        let sheet = decode(&[header, &b"\xfe\xff\xff\xff\x02\x01\x00\x01\xff"[..]].concat()).unwrap();
        assert_eq!(sheet.headings[1].clickhouse_type, "Array(String)");
        assert_eq!(sheet.rows, [["'-2'", r"[NULL, '\xff']"]]);
        assert!(decode(&[header, &b"\xfe"[..]].concat()).is_err());
    }
}
