//! Installs what a command needs and the machine lacks: Rust targets, emulators and loader tools.

mod from_source;
mod packages;
mod targets;
mod tools;

pub use packages::{install, require};
pub use targets::{Target, UNSTABLE, sysroot, toolchain_program};
pub use tools::Tool;
