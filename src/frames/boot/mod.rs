//! Start-up, and the ways in which memory arrives later.
//!
//! A `Plan` says what room a map needs, a `Placement` says where their metadata goes, and the `Builder`
//! carves it and brings the RAM online. `Settings` keeps what later additions need.

mod builder;
mod config;
mod placement;
mod plan;

pub(crate) use self::builder::{Builder, Settings, bring_online};
pub use self::config::Config;
pub(crate) use self::config::{Bands, mappable};
pub(crate) use self::placement::Placement;
pub(crate) use self::plan::Survey;
