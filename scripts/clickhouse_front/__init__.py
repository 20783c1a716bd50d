"""ClickHouse's HTTP interface over the embedded engine in chdb-core, for development only."""
