//! QEMU's `pc` and `q35`, started through PVH, Multiboot2 or UEFI.

mod mmu;
mod other_cpus;
mod overflow;
#[cfg(target_os = "none")]
mod start_32;
#[cfg(target_os = "uefi")]
mod start_uefi;
mod traps;
pub(crate) mod user;

pub use framewright::platform::X86_64 as Platform;
pub use mmu::page_table;
pub(crate) use mmu::{activate, decode, encode, load, refused, store};
pub(crate) use other_cpus::take_a_stack;
pub(crate) use overflow::run_on_stack;
pub(crate) use traps::init as load_descriptor_tables;

pub const NAME: &str = "x86-64";
