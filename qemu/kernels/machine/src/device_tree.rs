//! Start-up from a device tree, which AArch64 and RISC-V share.

use core::ptr;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use dtoolkit::Node;
use dtoolkit::fdt::Fdt;
use framewright::NodeId;
use recipes::device_tree::{number, text};

use crate::boot::{Boot, linked_image};
use crate::{cpu, paging};

static ADDRESS: AtomicU64 = AtomicU64::new(0);

/// The tree, which is excluded from the map for good. Ask again after paging is enabled.
pub fn get() -> Fdt<'static> {
    let offset = if paging::is_enabled() { paging::DIRECT_MAP } else { 0 };
    let tree = ptr::with_exposed_provenance((offset + ADDRESS.load(Relaxed)) as usize);
    // SAFETY: the loader put a tree there, which `start` checks, and nothing writes to it.
    unsafe { Fdt::from_raw_unchecked(tree) }
}

/// For `Config::distances`.
pub fn distance(from: NodeId, to: NodeId) -> u8 {
    recipes::device_tree::distance(get(), from, to)
}

/// # Safety
///
/// Only one call is allowed, on the CPU with id `boot_cpu`, with the tree's address.
pub(crate) unsafe fn start(address: u64, boot_cpu: usize) -> ! {
    ADDRESS.store(address, Relaxed);
    let tree = recipes::device_tree::open(get().data()).expect("the loader passes a device tree");

    let mut count = 1;
    let nodes = tree.find_node("/cpus").expect("the tree lists the CPUs").children();
    for node in nodes.filter(|node| node.name().starts_with("cpu@")) {
        let id = number(node, "reg").expect("a CPU has an id") as usize;
        let index = if id == boot_cpu { 0 } else { count };
        count += usize::from(id != boot_cpu);
        cpu::set_count(count);
        cpu::CPUS[index].hardware_id.store(id, Relaxed);
        cpu::CPUS[index].node.store(recipes::device_tree::numa_node(node).get(), Relaxed);
    }

    let regions = recipes::device_tree::regions(tree, address, linked_image());
    let arguments = tree.find_node("/chosen").and_then(|chosen| text(chosen, "bootargs"));
    let command_line = arguments.unwrap_or_default();
    // SAFETY: this runs once, at the kernel's entry.
    unsafe { Boot::new("a device tree", linked_image(), regions, command_line) }.run()
}
