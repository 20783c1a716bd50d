#![no_main]

tidemark_fuzz::program!(WORDS);
