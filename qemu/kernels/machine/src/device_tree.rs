//! Start-up from a device tree, which AArch64 and RISC-V share.

use core::ptr;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use fdt::Fdt;
use framewright::NodeId;
use recipes::device_tree::top_node;

use crate::boot::{Boot, linked_image};
use crate::{cpu, paging};

static ADDRESS: AtomicU64 = AtomicU64::new(0);

/// The tree, which is excluded from the map for good. Ask again after paging is enabled.
pub fn get() -> Fdt<'static> {
    let offset = if paging::is_enabled() { paging::DIRECT_MAP } else { 0 };
    let tree = ptr::with_exposed_provenance((offset + ADDRESS.load(Relaxed)) as usize);
    // SAFETY: the loader put a tree there, and nothing writes to it.
    unsafe { Fdt::from_ptr(tree) }.expect("the loader passes a device tree")
}

/// For `Config::distances`.
pub fn distance(from: NodeId, to: NodeId) -> u8 {
    recipes::device_tree::distance(&get(), from, to)
}

/// # Safety
///
/// Only one call is allowed, on the CPU with id `boot_cpu`, with the tree's address.
pub(crate) unsafe fn start(address: u64, boot_cpu: usize) -> ! {
    ADDRESS.store(address, Relaxed);
    let tree = get();

    let mut count = 1;
    let nodes = top_node(&tree, "cpus").expect("the tree lists the CPUs").children();
    for node in nodes.filter(|node| node.name.starts_with("cpu@")) {
        let id = node.property("reg").and_then(|reg| reg.as_usize()).expect("a CPU has an id");
        let index = if id == boot_cpu { 0 } else { count };
        count += usize::from(id != boot_cpu);
        cpu::set_count(count);
        cpu::CPUS[index].hardware_id.store(id, Relaxed);
        cpu::CPUS[index].node.store(recipes::device_tree::numa_node(node).get(), Relaxed);
    }

    let regions = recipes::device_tree::regions(&tree, address, linked_image());
    let arguments = top_node(&tree, "chosen").and_then(|chosen| chosen.property("bootargs"));
    let command_line = arguments.and_then(|it| it.as_str()).unwrap_or_default();
    // SAFETY: the only call, by the caller's promise.
    unsafe { Boot::new("a device tree", linked_image(), regions, command_line) }.run()
}
