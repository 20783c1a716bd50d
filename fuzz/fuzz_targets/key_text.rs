#![no_main]

tidemark_fuzz::program!(KEY_TEXT);
