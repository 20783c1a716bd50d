//! libpq's connection strings, as a URL or as keywords. `tokio-postgres` has a parser, but it refuses most of
//! the TLS parameters. An error says what is wrong without quoting anything, since any part may be a password.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

pub(super) type Parameters = BTreeMap<String, String>;

pub(super) fn parse(text: &str) -> Result<Parameters, &'static str> {
    let text = text.trim();
    let mut parameters =
        match ["postgres://", "postgresql://"].iter().find_map(|scheme| text.strip_prefix(scheme)) {
            Some(rest) => url(rest)?,
            None => keywords(text)?,
        };
    parameters.retain(|_, value| !value.is_empty());
    Ok(parameters)
}

fn decoded(part: &str) -> Result<String, &'static str> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if !part.split('%').skip(1).all(is_escape) {
        return Err("a `%` is not followed by two hexadecimal digits");
    }
    Ok(percent_decode_str(part).decode_utf8().map_err(|_| "an escape is not UTF-8")?.into_owned())
}

fn url(text: &str) -> Result<Parameters, &'static str> {
    let (credentials, rest) =
        text.split_once('@').filter(|(before, _)| !before.contains('/')).unwrap_or(("", text));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    // The rest of a password would be shown as the host or the database.
    if place.contains('@') {
        return Err("it has an `@` in its host or its database");
    }
    let (addresses, database) = place.split_once('/').unwrap_or((place, ""));
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for address in addresses.split(',') {
        let (host, port) = match address.strip_prefix('[').map(|rest| rest.split_once(']')) {
            Some(Some((host, ""))) => (host, ""),
            Some(Some((host, rest))) => (host, rest.strip_prefix(':').ok_or("text follows an IPv6 address")?),
            Some(None) => return Err("an IPv6 address lacks its `]`"),
            None => address.split_once(':').unwrap_or((address, "")),
        };
        hosts.push(host);
        ports.push(port);
    }
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(match pair.split_once('=').ok_or("a parameter has no `=`")? {
            // JDBC's spelling, which libpq takes too.
            ("ssl", "true") => ("sslmode", "require"),
            pair => pair,
        });
    }
    pairs.into_iter().map(|(name, value)| Ok((decoded(name)?, decoded(value)?))).collect()
}

fn keywords(mut text: &str) -> Result<Parameters, &'static str> {
    let mut parameters = Parameters::new();
    while !text.is_empty() {
        let is_word = |name: &str| name.trim_end().chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let (name, rest) = (text.split_once('=').filter(|(name, _)| is_word(name)))
            .ok_or("it neither starts with postgres:// nor is a list of name=value")?;
        let rest = rest.trim_start();
        let is_quoted = rest.starts_with('\'');
        let (mut characters, mut value) = (rest[usize::from(is_quoted)..].chars(), String::new());
        loop {
            match characters.next() {
                None if is_quoted => return Err("a quote is not closed"),
                None => break,
                Some('\'') if is_quoted => break,
                Some(c) if c.is_whitespace() && !is_quoted => break,
                Some('\\') => value.extend(characters.next()),
                Some(c) => value.push(c),
            }
        }
        parameters.insert(name.trim_end().to_owned(), value);
        text = characters.as_str().trim_start();
    }
    Ok(parameters)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(text: &str) -> String {
        parse(text).unwrap().iter().map(|(name, value)| format!("{name}={value};")).collect()
    }

    #[test]
    fn both_of_libpqs_forms_are_read() {
        for (text, expected) in [
            ("postgresql://db", "host=db;"),
            ("postgres://u:p%40s:s?@db:1/sh%C3%B6p", "dbname=shöp;host=db;password=p@s:s?;port=1;user=u;"),
            ("postgres://[::1]:1,b,c:3/?ssl=true", "host=::1,b,c;port=1,,3;sslmode=require;"),
            ("postgres:///shop?host=/run/pg&port=2&user=a@b", "dbname=shop;host=/run/pg;port=2;user=a@b;"),
            (
                "postgres://%2Frun%2Fpg/a?dbname=b&options=-c%20x%3Dy+z",
                "dbname=b;host=/run/pg;options=-c x=y+z;",
            ),
            (
                " host = a,b\tpassword='it\\'s \\\\ me'user=a\\ b dbname=''\n",
                "host=a,b;password=it's \\ me;user=a b;",
            ),
        ] {
            assert_eq!(shown(text), expected);
        }
    }

    #[test]
    fn a_password_that_spills_into_another_part_is_refused() {
        for text in [
            "postgres://u:p@ss@db/shop",
            "postgres://u:12/34@db/shop",
            "postgres://u:p@ss/word@db",
            "postgres://u:100%@db",
            "postgres://[::1/shop",
            "mysql://u:p@db/shop?a=b",
            "host=db password=two words",
            "host=db password='open",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
