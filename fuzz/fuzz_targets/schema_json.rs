#![no_main]

tidemark_fuzz::program!(SCHEMA_JSON);
