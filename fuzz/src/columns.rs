//! A small stream for each column type. An input's first byte chooses one.

use std::sync::{Arc, LazyLock};

use tidemark_schemas::codec::{EventEncoder, RowLayout, Transcoder};
use tidemark_schemas::stream::{Column, StreamSchema};
use tidemark_schemas::types::{ColumnType, Kind};

/// -12.5
const NUMERIC: &[u8] = &[0, 2, 0, 0, 0x40, 0, 0, 1, 0, 12, 0x13, 0x88];
const EIGHT_BYTES: &[u8] = &[0, 0, 0, 1, 2, 3, 4, 5];

/// Each kind, with a value as PostgreSQL sends it.
const KINDS: [(Kind, &[u8]); 17] = [
    (Kind::Bool, &[1]),
    (Kind::Int16, &[0xff, 2]),
    (Kind::Int32, &[0, 1, 2, 3]),
    (Kind::Int64, EIGHT_BYTES),
    (Kind::Float32, &[0x3f, 0x80, 0, 0]),
    (Kind::Float64, &[0x3f, 0xf0, 0, 0, 0, 0, 0, 0]),
    (Kind::Decimal { precision: 9, scale: 2 }, NUMERIC),
    (Kind::Decimal { precision: 18, scale: 5 }, NUMERIC),
    (Kind::Decimal { precision: 38, scale: 11 }, NUMERIC),
    (Kind::Decimal { precision: 76, scale: 40 }, NUMERIC),
    (Kind::Text, "né".as_bytes()),
    (Kind::Bytes, &[0, 0xff]),
    (Kind::Uuid, &[7; 16]),
    (Kind::Date, &[0, 0, 2, 3]),
    (Kind::Time, EIGHT_BYTES),
    (Kind::Timestamp, EIGHT_BYTES),
    (Kind::TimestampTz, EIGHT_BYTES),
];

/// Its key has the kind of its one value.
pub struct Stream {
    pub layout: RowLayout,
    pub encoder: EventEncoder,
    pub transcoder: Transcoder,
    /// As PostgreSQL sends them.
    pub key: &'static [u8],
    pub value: Vec<u8>,
}

pub fn column(field: &str, column_type: ColumnType) -> Column {
    Column {
        field: field.to_owned(),
        name: field.to_owned(),
        column_type,
        attribute: 1,
        is_shape: false,
        filled_after: None,
    }
}

impl Stream {
    fn new(column_type: ColumnType, key: &'static [u8], value: Vec<u8>) -> Self {
        let schema = Arc::new(StreamSchema {
            stream: "items".to_owned(),
            generation: 1,
            version: 1,
            since: 0,
            key: vec![column("id", ColumnType::Required(column_type.kind()))],
            values: vec![column("v", column_type)],
            layout: Default::default(),
            retired: Vec::new(),
            topic: None,
            serving: Default::default(),
        });
        let layout = RowLayout::new(schema.clone());
        let transcoder = Transcoder::new(&schema, &layout).expect("a schema fits its own table");
        Self { layout, encoder: EventEncoder::new(schema), transcoder, key, value }
    }

    pub fn schema(&self) -> &StreamSchema {
        self.layout.schema()
    }

    pub fn encode(&self, value: &[u8]) -> Option<Vec<u8>> {
        let mut event = Vec::new();
        self.encoder.key(|_| Some(self.key), &mut event).ok()?;
        self.encoder.row(|_| Some(value), 7, &mut event).ok()?;
        Some(event)
    }

    pub fn event(&self) -> Vec<u8> {
        self.encode(&self.value).expect("the sample is valid")
    }

    pub fn row(&self) -> Vec<u8> {
        let mut row = Vec::new();
        self.transcoder.transcode(&self.event(), 3, &mut row).expect("the sample is valid");
        row
    }
}

/// Of one dimension: the element, and a NULL.
fn array(element: &[u8]) -> Vec<u8> {
    let header = [1, 1, 0, 2, 1, element.len() as i32].map(i32::to_be_bytes);
    [header.as_flattened(), element, &[0xff; 4]].concat()
}

pub static STREAMS: LazyLock<Vec<Stream>> = LazyLock::new(|| {
    let forms = |(kind, raw): (Kind, &'static [u8])| {
        [
            Stream::new(ColumnType::Required(kind), raw, raw.to_vec()),
            Stream::new(ColumnType::Nullable(kind), raw, raw.to_vec()),
            Stream::new(ColumnType::Array(kind), raw, array(raw)),
        ]
    };
    let vector = Stream::new(ColumnType::Vector, &[0; 4], vec![0, 2, 0, 0, 0x3f, 0x80, 0, 0, 0xc0, 0, 0, 0]);
    KINDS.into_iter().flat_map(forms).chain([vector]).collect()
});

/// Builds the streams, so that no input is charged for them.
pub fn prepare() {
    LazyLock::force(&STREAMS);
}

pub fn choose(input: &[u8]) -> Option<(&'static Stream, &[u8])> {
    let (choice, rest) = input.split_first()?;
    Some((&STREAMS[usize::from(*choice) % STREAMS.len()], rest))
}

/// An input for each stream.
pub fn seeds(rest: impl Fn(&Stream) -> Vec<u8>) -> Vec<Vec<u8>> {
    (0..).zip(STREAMS.iter()).map(|(choice, stream)| [vec![choice], rest(stream)].concat()).collect()
}
