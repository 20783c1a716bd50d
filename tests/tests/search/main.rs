//! Reading the copy: scope, the two arms, the guard, pins, soft deletes and expiry.

mod absence;
mod archive;
mod chat;
mod guard;
mod history;
mod layout;
mod leaks;
mod pins;
mod ranges;
mod rebuild;
mod server;
mod snapshot;
mod support;
mod text;
mod vector;
mod words;
