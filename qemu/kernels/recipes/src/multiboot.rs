//! Multiboot 1, as with GRUB's `multiboot` and QEMU's `-kernel` for a 32-bit file. Set bit 1 of the header's flags.

use core::{iter, ptr};

use framewright::map::{Region, RegionKind};
use framewright::{KIB, MIB, PhysRange};

/// What `eax` holds at the entry point.
pub const MAGIC: u32 = 0x2bad_b002;

/// What `ebx` points to there.
#[repr(C)]
pub struct Information {
    flags: u32,
    _lower_kib: u32,
    upper_kib: u32,
    _boot_device: u32,
    pub command_line: u32,
    module_count: u32,
    modules: u32,
    _symbols: [u32; 4],
    map_size: u32,
    map: u32,
}

#[repr(C, packed)]
struct Entry {
    /// Of what follows it.
    entry_size: u32,
    start: u64,
    size: u64,
    kind: u32,
}

const HAS_SIZES: u32 = 1;
const HAS_MODULES: u32 = 1 << 3;
const HAS_MAP: u32 = 1 << 6;

/// The first MiB, to which a PC's firmware may write. The page at 0x8000 is left: claim it to start
/// the other CPUs there.
const LOW_MEMORY: [(u64, u64); 2] = [(0, 0x8000), (0x9000, 0x10_0000)];

/// The map, less low memory, the kernel and its modules. The information, the command line and the
/// kernel's symbols may lie in usable RAM: copy what you need of them before `init`.
///
/// # Safety
///
/// `info` is the loader's, and the tables it points to are identity-mapped and intact.
pub unsafe fn regions(info: &Information, kernel: PhysRange) -> impl Iterator<Item = Region> {
    assert!(info.flags & (HAS_MAP | HAS_SIZES) != 0, "no Multiboot memory map");
    let has_map = info.flags & HAS_MAP != 0;
    let mut left = info.map..info.map + if has_map { info.map_size } else { 0 };
    let map = iter::from_fn(move || {
        let at = ptr::with_exposed_provenance::<Entry>(left.clone().next()? as usize);
        // SAFETY: an entry of the loader's map starts there.
        let entry = unsafe { at.read() };
        left.start += 4 + entry.entry_size;
        Some(Region::new(PhysRange::at(entry.start, entry.size), RegionKind::from_e820(entry.kind)))
    });
    let upper =
        (!has_map).then(|| Region::usable(PhysRange::at(MIB, u64::from(info.upper_kib) * KIB)));
    let modules =
        (0..if info.flags & HAS_MODULES == 0 { 0 } else { info.module_count }).map(|index| {
            let at = ptr::with_exposed_provenance::<[u32; 2]>((info.modules + 16 * index) as usize);
            // SAFETY: each module has four words there, of which these are the first.
            let [start, end] = unsafe { at.read_unaligned() }.map(u64::from);
            PhysRange::new(start, end)
        });
    map.chain(upper)
        .chain(modules.chain([kernel]).map(Region::reserved))
        .chain(LOW_MEMORY.map(|(start, end)| Region::reserved(PhysRange::new(start, end))))
}
