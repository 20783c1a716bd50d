//! Random values of each mapped type, with what Avro and ClickHouse must make of them. No codec of ours is used.

use apache_avro::types::Value;
use ethnum::I256;
use fastrand::Rng;

const MICROS_PER_DAY: i64 = 86_400_000_000;
/// 0001-01-01 and 9999-12-31.
const DAYS: (i64, i64) = (-719_162, 2_932_896);

pub struct Sample {
    /// An SQL expression, which is then cast to the type.
    pub postgres: String,
    pub avro: Value,
    /// What [`Type::read`] must print.
    pub clickhouse: String,
}

pub struct Type {
    pub name: String,
    /// A ClickHouse expression that prints the value `$`.
    pub read: String,
    pub draw: Box<dyn Fn(&mut Rng) -> Sample>,
}

fn of(name: &str, read: &str, draw: impl Fn(&mut Rng) -> Sample + 'static) -> Type {
    Type { name: name.to_owned(), read: read.to_owned(), draw: Box::new(draw) }
}

fn pick<T: Copy>(random: &mut Rng, among: &[T]) -> T {
    among[random.usize(..among.len())]
}

/// Of any magnitude, and often at an end of the range or where a varint gains a byte.
fn integer(random: &mut Rng, low: i64, high: i64) -> i64 {
    let power = 1_i64 << random.u32(..63);
    let (any, small) = (random.i64(low..=high), random.i64(..) >> random.u32(..64));
    pick(random, &[low, high, power, power - 1, -power, -power - 1, any, any, small]).clamp(low, high)
}

fn whole(name: &str, low: i64, high: i64, avro: fn(i64) -> Value) -> Type {
    of(name, "toString($)", move |random| {
        let value = integer(random, low, high);
        Sample { postgres: format!("'{value}'"), avro: avro(value), clickhouse: value.to_string() }
    })
}

/// PostgreSQL reads only one NaN.
fn single(random: &mut Rng) -> f32 {
    let any = Some(f32::from_bits(random.u32(..))).filter(|any| !any.is_nan()).unwrap_or(f32::NAN);
    pick(random, &[any, any, any, any, -0.0, f32::NAN, f32::NEG_INFINITY, f32::MAX, f32::from_bits(1)])
}

fn double(random: &mut Rng) -> f64 {
    let any = Some(f64::from_bits(random.u64(..))).filter(|any| !any.is_nan()).unwrap_or(f64::NAN);
    pick(random, &[any, any, any, any, -0.0, f64::NAN, f64::INFINITY, f64::MIN, f64::from_bits(1)])
}

/// With the runs of zeros that PostgreSQL leaves out of its binary form, and the nines that fill a type.
fn number(random: &mut Rng, precision: usize, scale: usize) -> String {
    let (mut from, mut to) = (random.usize(..=precision), random.usize(..=precision));
    let lowest = pick(random, &['0', '0', '0', '9']);
    if from > to || lowest == '9' {
        (from, to) = (0, precision);
    }
    let digit = |place| if (from..to).contains(&place) { random.char(lowest..='9') } else { '0' };
    let digits: String = (0..precision).map(digit).collect();
    let sign = if random.bool() && digits.contains(|digit| digit != '0') { "-" } else { "" };
    let (whole, fraction) = digits.split_at(precision - scale);
    format!("{sign}{:0>1}{}{fraction}", whole.trim_start_matches('0'), if scale > 0 { "." } else { "" })
}

fn decimal(name: &str, precision: usize, scale: usize) -> Type {
    of(name, &format!("toDecimalString($, {scale})"), move |random| {
        let text = number(random, precision, scale);
        let bytes = text.replace('.', "").parse::<I256>().unwrap().to_be_bytes();
        let is_padding = |pair: &&[u8]| pair[0] == if pair[1] < 0x80 { 0 } else { 0xff };
        let shortest = &bytes[bytes.windows(2).take_while(is_padding).count()..];
        let avro = Value::Decimal(apache_avro::Decimal::new(shortest).unwrap());
        Sample { postgres: format!("'{text}'"), avro, clickhouse: text }
    })
}

fn characters(random: &mut Rng, length: usize) -> String {
    let character = |_| {
        let (ascii, any) = (random.char('\x01'..='\x7f'), random.char('\x01'..));
        let special = pick(random, &['\\', '\'', '"', '\n', '\t', ' ', '{', ',']);
        pick(random, &[ascii, any, special])
    };
    (0..length).map(character).collect()
}

fn length(random: &mut Rng) -> usize {
    pick(random, &[0, 1, 2, 7, 20, 63, 64, 128])
}

/// A type that travels as text. `draw` gives it as PostgreSQL prints it.
fn text(name: &str, draw: impl Fn(&mut Rng) -> String + 'static) -> Type {
    of(name, "hex($)", move |random| {
        let text = draw(random);
        let clickhouse = hex::encode_upper(&text);
        Sample { postgres: format!("convert_from('\\x{clickhouse}', 'UTF8')"), avro: text.into(), clickhouse }
    })
}

fn clock(micros: i64) -> String {
    let seconds = micros / 1_000_000;
    format!("{:02}:{:02}:{:02}.{:06}", seconds / 3600, seconds / 60 % 60, seconds % 60, micros % 1_000_000)
}

fn date(random: &mut Rng) -> Sample {
    let (postgres, days) = match (random.u8(..12), integer(random, DAYS.0, DAYS.1) as i32) {
        (0, _) => ("'infinity'".to_owned(), i32::MAX),
        (1, _) => ("'-infinity'".to_owned(), i32::MIN),
        (_, days) => (format!("date '1970-01-01' + {days}"), days),
    };
    Sample { postgres, avro: Value::Date(days), clickhouse: days.to_string() }
}

fn timestamp(name: &str, zone: &'static str, avro: fn(i64) -> Value) -> Type {
    of(name, "toString(toUnixTimestamp64Micro($))", move |random| {
        let finite = integer(random, DAYS.0 * MICROS_PER_DAY, (DAYS.1 + 1) * MICROS_PER_DAY - 1);
        let (days, time) = (finite.div_euclid(MICROS_PER_DAY), clock(finite.rem_euclid(MICROS_PER_DAY)));
        let (postgres, micros) = match random.u8(..12) {
            0 => ("'infinity'".to_owned(), i64::MAX),
            1 => ("'-infinity'".to_owned(), i64::MIN),
            _ => (format!("(date '1970-01-01' + {days} + time '{time}'){zone}"), finite),
        };
        Sample { postgres, avro: avro(micros), clickhouse: micros.to_string() }
    })
}

/// What [`scalars`] and [`vector`] need.
pub const DEFINITIONS: &str =
    "CREATE EXTENSION vector; CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN price AS numeric(5,2)";

pub fn scalars() -> Vec<Type> {
    let mut types = vec![
        of("bool", "toString($)", |random| {
            let value = random.bool();
            Sample { postgres: value.to_string(), avro: value.into(), clickhouse: value.to_string() }
        }),
        whole("int2", i16::MIN.into(), i16::MAX.into(), |value| Value::Int(value as i32)),
        whole("int4", i32::MIN.into(), i32::MAX.into(), |value| Value::Int(value as i32)),
        whole("int8", i64::MIN, i64::MAX, Value::Long),
        of("float4", "toString(reinterpretAsUInt32($))", |random| {
            let value = single(random);
            Sample {
                postgres: format!("'{value:e}'"),
                avro: value.into(),
                clickhouse: value.to_bits().to_string(),
            }
        }),
        of("float8", "toString(reinterpretAsUInt64($))", |random| {
            let value = double(random);
            Sample {
                postgres: format!("'{value:e}'"),
                avro: value.into(),
                clickhouse: value.to_bits().to_string(),
            }
        }),
        of("bytea", "hex($)", |random| {
            let bytes: Vec<u8> = (0..length(random)).map(|_| random.u8(..)).collect();
            let clickhouse = hex::encode_upper(&bytes);
            Sample { postgres: format!("'\\x{clickhouse}'"), avro: Value::Bytes(bytes), clickhouse }
        }),
        of("uuid", "toString($)", |random| {
            let uuid = apache_avro::Uuid::from_u128(random.u128(..) >> pick(random, &[0, 0, 64, 127]));
            Sample { postgres: format!("'{uuid}'"), avro: Value::Uuid(uuid), clickhouse: uuid.to_string() }
        }),
        of("date", "toString(toInt32($))", date),
        of("time", "toString($)", |random| {
            let micros = integer(random, 0, MICROS_PER_DAY);
            let clickhouse = clock(micros);
            Sample { postgres: format!("'{clickhouse}'"), avro: Value::TimeMicros(micros), clickhouse }
        }),
        timestamp("timestamp", "", Value::LocalTimestampMicros),
        timestamp("timestamptz", " AT TIME ZONE 'UTC'", Value::TimestampMicros),
        decimal("price", 5, 2),
        text("text", |random| {
            let length = length(random);
            characters(random, length)
        }),
        text("varchar(9)", |random| characters(random, 7)),
        text("char(4)", |random| characters(random, 3) + " "),
        text("numeric", |random| if random.u8(..9) == 0 { "NaN".to_owned() } else { number(random, 99, 40) }),
        text("json", |random| format!("[ {},{}]", serde_json::json!(characters(random, 5)), random.i64(..))),
        text("jsonb", |random| format!("{{\"n\": {}}}", number(random, 30, 3))),
        text("interval", |random| {
            format!("{} days {}", random.i32(2..), clock(random.i64(0..1 << 44) * 10 + 1))
        }),
        text("inet", |random| format!("{}/{}", std::net::Ipv4Addr::from(random.u32(..)), random.u8(..32))),
        text("mood", |random| pick(random, &["sad", "glad"]).to_owned()),
    ];
    // Both sides of each width that ClickHouse has, and every place of the point in a base-10,000 digit.
    for (precision, scale) in [(1, 0), (9, 9), (10, 3), (18, 1), (19, 4), (38, 10), (39, 0), (76, 38)] {
        types.push(decimal(&format!("numeric({precision},{scale})"), precision, scale));
    }
    types
}

pub fn vector() -> Type {
    of("vector", "arrayStringConcat(arrayMap(x -> toString(reinterpretAsUInt32(x)), $), ',')", |random| {
        let length = length(random).max(1);
        let finite = std::iter::repeat_with(|| single(random)).filter(|value| value.is_finite());
        let floats: Vec<f32> = finite.take(length).collect();
        let each = |show: fn(&f32) -> String| floats.iter().map(show).collect::<Vec<_>>().join(",");
        Sample {
            postgres: format!("'[{}]'", each(|value| format!("{value:e}"))),
            avro: Value::Array(floats.iter().copied().map(Value::Float).collect()),
            clickhouse: each(|value| value.to_bits().to_string()),
        }
    })
}
