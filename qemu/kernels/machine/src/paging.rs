//! The kernel's page tables: four levels of 512 entries on every architecture.
//!
//! ```text
//! identity                 the kernel image and the devices, and no other RAM
//! SCRATCH..                free for the kernel's own mappings
//! DIRECT_MAP..             RAM below 4 GiB; the rest after `map_all_ram`
//! ```
//!
//! Tables come from a pool in the image, so they exist before the allocator does and leave its totals
//! alone. Only CPU 0 changes them.

use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use framewright::map::{Region, RegionKind};
use framewright::{Bytes, GIB, KIB, MIB, PhysAddr, PhysRange};

use crate::{arch, kernel_image};

/// Where physical address 0 is mapped.
pub const DIRECT_MAP: u64 = 0xffff_8000_0000_0000;
/// The start of 64 TiB of unused addresses.
pub const SCRATCH: u64 = 0x4000_0000_0000;
/// What [`enable`] puts in the direct map.
pub const BOOT_CEILING: PhysAddr = PhysAddr::new(4 << 30);

#[repr(C, align(4096))]
pub(crate) struct Table([AtomicU64; 512]);

/// The first is the top-level table.
pub(crate) static TABLES: [Table; 32] = [const { Table([const { AtomicU64::new(0) }; 512]) }; 32];
static TABLES_USED: AtomicUsize = AtomicUsize::new(1);
static ENABLED: AtomicBool = AtomicBool::new(false);

/// A page-table entry. Level 0 maps 4 KiB, level 1 2 MiB and level 2 1 GiB.
#[derive(Clone, Copy)]
pub(crate) enum Entry {
    Absent,
    Table(u64),
    Ram(u64),
    Device(u64),
}

/// The physical address of the top-level table.
pub fn root() -> u64 {
    (&raw const TABLES).addr() as u64
}

/// `address` in the direct map.
pub fn to_virt<T>(address: PhysAddr) -> *mut T {
    ptr::with_exposed_provenance_mut((DIRECT_MAP + address.get()) as usize)
}

/// Whether [`enable`] has run.
pub fn is_enabled() -> bool {
    ENABLED.load(Relaxed)
}

fn page_size(level: u32) -> Bytes {
    Bytes::new(4096 << (9 * level))
}

/// The entry for `virt` at `level`, or the one above it that is no table, and its level.
fn walk(virt: u64, level: u32) -> (&'static AtomicU64, u32) {
    let (mut table, mut at) = (&TABLES[0], 3);
    loop {
        let slot = &table.0[(virt / page_size(at).get()) as usize % 512];
        match arch::decode(slot.load(Relaxed), at) {
            Entry::Table(next) if at > level => table = &TABLES[(next - root()) as usize / 4096],
            _ => return (slot, at),
        }
        at -= 1;
    }
}

fn install(virt: u64, page: Entry, size: Bytes) {
    let level = (0..3).find(|&level| page_size(level) == size).expect("no such page size");
    assert!(virt.is_multiple_of(size.get()), "{virt:#x} is not aligned to {size}");
    loop {
        let (slot, at) = walk(virt, level);
        assert_eq!(slot.load(Relaxed), 0, "{virt:#x} is already mapped");
        if at == level {
            return slot.store(arch::encode(page, at), Relaxed);
        }
        // No read-modify-write: the MMU may be off.
        let used = TABLES_USED.load(Relaxed);
        TABLES_USED.store(used + 1, Relaxed);
        let table = (&raw const TABLES[used]).addr() as u64;
        slot.store(arch::encode(Entry::Table(table), at), Relaxed);
    }
}

fn pages(range: PhysRange, size: Bytes) -> impl Iterator<Item = u64> {
    let first = range.start().get() / size.get() * size.get();
    (first..range.end().get()).step_by(size.get() as usize)
}

/// Switches to the kernel's own tables. RAM outside the image is then reachable only through the
/// direct map, so a pointer left over from before faults.
///
/// # Safety
///
/// Nothing uses such a pointer afterwards.
pub unsafe fn enable() {
    for page in pages(kernel_image(), 4 * KIB) {
        install(page, Entry::Ram(page), 4 * KIB);
    }
    for &(start, size) in arch::DEVICES {
        for page in pages(PhysRange::at(start, size), 4 * KIB) {
            install(page, Entry::Device(page), 4 * KIB);
        }
    }
    for page in pages(PhysRange::new(arch::RAM_START, BOOT_CEILING), 2 * MIB) {
        install(DIRECT_MAP + page, Entry::Ram(page), 2 * MIB);
    }
    // SAFETY: the image, with its stacks, stays where it is; the caller vouches for the rest.
    unsafe { arch::activate(root()) };
    ENABLED.store(true, Relaxed);
}

/// Extends the direct map over all the RAM in `regions`, and returns its new ceiling.
pub fn map_all_ram(regions: &[Region]) -> PhysAddr {
    let ram = regions.iter().filter(|region| region.kind() != RegionKind::Reserved);
    let end = ram.map(|region| region.range().end()).fold(BOOT_CEILING, PhysAddr::max);
    for page in pages(PhysRange::new(BOOT_CEILING, end), GIB) {
        install(DIRECT_MAP + page, Entry::Ram(page), GIB);
    }
    arch::flush_tlb();
    end
}

/// Maps one page of 4 KiB, 2 MiB or 1 GiB. It is usable after [`arch::flush_tlb`].
pub fn map(virt: u64, phys: PhysAddr, size: Bytes) {
    assert!(phys.get().is_multiple_of(size.get()), "{phys} is not aligned to {size}");
    install(virt, Entry::Ram(phys.get()), size);
}

/// Makes the top-level entry for `virt` lead to `table`, which is the caller's to fill.
pub fn hang_from_the_top(virt: u64, table: PhysAddr) {
    let old = walk(virt, 3).0.swap(arch::encode(Entry::Table(table.get()), 3), Relaxed);
    assert_eq!(old, 0, "{virt:#x} is already mapped");
    arch::flush_tlb();
}

/// The page that [`map`] put over `virt`.
pub fn lookup(virt: u64) -> Option<PhysRange> {
    let (slot, level) = walk(virt, 0);
    match arch::decode(slot.load(Relaxed), level) {
        Entry::Ram(page) => Some(PhysRange::at(page, page_size(level))),
        _ => None,
    }
}

/// Removes the page over `virt` and returns it. It stays in the TLB until [`arch::flush_tlb`].
///
/// # Safety
///
/// Nothing needs the mapping any more.
pub unsafe fn unmap(virt: u64) -> PhysRange {
    let page = lookup(virt).expect("the address is mapped");
    walk(virt, 0).0.store(0, Relaxed);
    page
}
