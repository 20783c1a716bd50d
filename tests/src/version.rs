//! What a test may expect of the ClickHouse that it was given. It goes by the version, which the product does not.

use crate::Pipeline;

#[derive(Clone, Copy, Debug)]
pub struct ClickHouseVersion {
    pub has_time: bool,
    pub has_all_years: bool,
    /// It can use skip indexes under `FINAL`, and has the type `JSON`.
    pub is_after_24: bool,
    /// It folds the case of letters whose other case is not one letter of the same length.
    pub folds_all_letters: bool,
}

impl Pipeline {
    pub async fn clickhouse_version(&self) -> ClickHouseVersion {
        let version = self.clickhouse("SELECT version()").await;
        let numbers: Vec<u32> =
            version.split('.').map(|part| part.parse().expect("a version has numbers")).collect();
        ClickHouseVersion {
            has_time: numbers[..] >= [26, 3][..],
            folds_all_letters: numbers[..] >= [25, 8][..],
            is_after_24: numbers[0] > 24,
            has_all_years: numbers[..] >= [26, 7][..],
        }
    }
}
