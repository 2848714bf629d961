//! What every layer uses: addresses, units, reports of misuse and corruption, and a carver for tables.

pub(crate) mod addr;
pub(crate) mod attributes;
pub(crate) mod carver;
pub(crate) mod corruption;
pub(crate) mod extent;
pub(crate) mod hint;
pub(crate) mod misuse;
#[cfg(feature = "debug")]
pub(crate) mod origin;
pub(crate) mod poison;
pub(crate) mod refusal;
pub(crate) mod unwind;
mod weak;
