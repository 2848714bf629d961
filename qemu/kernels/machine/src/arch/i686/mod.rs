//! QEMU's `pc` in 32-bit mode, started through Multiboot. It uses PAE if the CPU has that, and else two levels.

mod mmu;
mod overflow;
mod start;
mod traps;
pub(crate) mod user;

pub use framewright::platform::I686 as Platform;
pub(crate) use mmu::{activate, decode, encode, load, refused, store};
pub use mmu::{has_pae, running_page};
pub(crate) use overflow::run_on_stack;
pub(crate) use start::take_a_stack;
pub(crate) use traps::load_descriptor_tables;

pub const NAME: &str = "i686";
