//! The kernel's page tables: four levels of 512 entries on every 64-bit architecture. On i686 there are three with PAE, and
//! else two of 1,024.
//!
//! ```text
//! identity                 the kernel image and the devices, and no other RAM
//! SCRATCH..                free for the kernel's own mappings
//! DIRECT_MAP..             RAM below 4 GiB; the rest after `map_all_ram`. On i686 only the first 768 MiB, for good
//! ```
//!
//! Tables come from a pool in the image, so they exist before the allocator does and leave its totals
//! alone. Only CPU 0 changes them.

use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use framewright::map::{Region, RegionKind};
use framewright::{Bytes, GIB, KIB, PhysAddr, PhysRange};

use crate::{arch, kernel_image};

const IS_I686: bool = cfg!(target_arch = "x86");

/// Where physical address 0 is mapped.
pub const DIRECT_MAP: u64 = if IS_I686 { 0xc000_0000 } else { 0xffff_8000_0000_0000 };
/// The start of 64 TiB of unused addresses, or on i686 of 2 GiB.
pub const SCRATCH: u64 = if IS_I686 { 1 << 30 } else { 0x4000_0000_0000 };
/// What [`enable`] puts in the direct map.
pub const BOOT_CEILING: PhysAddr = PhysAddr::new(if IS_I686 { 768 << 20 } else { 4 << 30 });
/// No RAM from here on is ever in it.
pub const CEILING: PhysAddr = if IS_I686 { BOOT_CEILING } else { PhysAddr::new(u64::MAX) };

#[repr(C, align(4096))]
pub(crate) struct Table([AtomicU64; 512]);

/// The first is the top-level table.
pub(crate) static TABLES: [Table; 32] = [const { Table([const { AtomicU64::new(0) }; 512]) }; 32];
static TABLES_USED: AtomicUsize = AtomicUsize::new(1);
static ENABLED: AtomicBool = AtomicBool::new(false);

/// A page-table entry. Level 0 maps 4 KiB.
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

/// The levels of tables.
pub fn levels() -> u32 {
    #[cfg(target_arch = "x86")]
    return 2 + u32::from(arch::has_pae());
    #[cfg(not(target_arch = "x86"))]
    4
}

/// What an entry of `level` maps.
pub fn page_size(level: u32) -> Bytes {
    Bytes::new(4096 << (if levels() == 2 { 10 } else { 9 } * level))
}

/// The place of an entry.
#[derive(Clone, Copy)]
pub(crate) enum Slot {
    Short(&'static AtomicU32),
    Long(&'static AtomicU64),
}

impl Slot {
    /// # Safety
    ///
    /// `table` is one of that `level`, and stays while the result is used.
    pub(crate) unsafe fn of(table: *const u8, virt: u64, level: u32) -> Self {
        let index = (virt / page_size(level).get()) as usize;
        // SAFETY: each index lies in a frame.
        unsafe {
            match levels() {
                2 => Self::Short(&*table.cast::<AtomicU32>().add(index % 1024)),
                _ => Self::Long(&*table.cast::<AtomicU64>().add(index % 512)),
            }
        }
    }

    pub(crate) fn get(self) -> u64 {
        match self {
            Self::Short(entry) => entry.load(Relaxed).into(),
            Self::Long(entry) => entry.load(Relaxed),
        }
    }

    fn set(self, bits: u64) {
        match self {
            Self::Short(entry) => entry.store(bits.try_into().unwrap(), Relaxed),
            Self::Long(entry) => entry.store(bits, Relaxed),
        }
    }
}

/// The entry for `virt` at `level`, or the one above it that is no table, and its level.
fn walk(virt: u64, level: u32) -> (Slot, u32) {
    let (mut table, mut at) = (&TABLES[0], levels() - 1);
    loop {
        // SAFETY: the tables are static.
        let slot = unsafe { Slot::of(table.0.as_ptr().cast(), virt, at) };
        match arch::decode(slot.get(), at) {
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
        assert_eq!(slot.get(), 0, "{virt:#x} is already mapped");
        if at == level {
            return slot.set(arch::encode(page, at));
        }
        // No read-modify-write: the MMU may be off.
        let used = TABLES_USED.load(Relaxed);
        TABLES_USED.store(used + 1, Relaxed);
        let table = (&raw const TABLES[used]).addr() as u64;
        slot.set(arch::encode(Entry::Table(table), at));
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
    for page in pages(PhysRange::new(arch::RAM_START, BOOT_CEILING), page_size(1)) {
        install(DIRECT_MAP + page, Entry::Ram(page), page_size(1));
    }
    // SAFETY: the image, with its stacks, stays where it is; the caller vouches for the rest.
    unsafe { arch::activate(root()) };
    ENABLED.store(true, Relaxed);
}

/// Extends the direct map over all the RAM in `regions`, and returns its new ceiling.
pub fn map_all_ram(regions: &[Region]) -> PhysAddr {
    let ram = regions.iter().filter(|region| region.kind() != RegionKind::Reserved);
    let end = ram.map(|region| region.range().end()).fold(BOOT_CEILING, PhysAddr::max).min(CEILING);
    for page in pages(PhysRange::new(BOOT_CEILING, end), GIB).filter(|_| end > BOOT_CEILING) {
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
    let (slot, top) = walk(virt, levels() - 1);
    assert_eq!(slot.get(), 0, "{virt:#x} is already mapped");
    slot.set(arch::encode(Entry::Table(table.get()), top));
    arch::flush_tlb();
}

/// The page that [`map`] put over `virt`.
pub fn lookup(virt: u64) -> Option<PhysRange> {
    let (slot, level) = walk(virt, 0);
    match arch::decode(slot.get(), level) {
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
    walk(virt, 0).0.set(0);
    page
}
