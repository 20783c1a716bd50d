//! A pipeline that the released `tidemark` filled goes on under today's.
//!
//! `shop` is the application and its pipeline. To cover a new kind of stored state, have the release store it in
//! `stored::fill`, and look for it afterwards. To cover a new migration, have it killed in `rolling`.

mod registry;
mod rolling;
mod shop;
mod stored;
