//! Installs what a command needs and the machine lacks: Rust targets, emulators and loader tools.

mod from_source;
mod packages;
mod sysroot;
mod targets;
mod tools;

pub use packages::{install, require};
pub use sysroot::sysroot;
pub use targets::{Target, UNSTABLE, toolchain_program};
pub use tools::Tool;
