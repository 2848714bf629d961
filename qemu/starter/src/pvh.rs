//! PVH, as with QEMU's `-kernel`. The map is an E820 table.

use core::{ptr, slice};

use framewright::PhysRange;
use framewright::map::{Region, RegionKind};

/// What `ebx` points to at the entry point.
#[repr(C)]
pub struct StartInfo {
    magic: u32,
    version: u32,
    _flags: u32,
    module_count: u32,
    modules: u64,
    pub command_line: u64,
    _rsdp: u64,
    map: u64,
    map_entries: u32,
}

#[repr(C)]
struct Entry {
    start: u64,
    size: u64,
    kind: u32,
    _reserved: u32,
}

#[repr(C)]
struct Module {
    start: u64,
    size: u64,
    _command_line: u64,
    _reserved: u64,
}

/// # Safety
///
/// `count` values lie at `address`, unless `count` is 0.
unsafe fn table<'a, T>(address: u64, count: u32) -> &'a [T] {
    if count == 0 {
        return &[];
    }
    // SAFETY: the loader put that table there, and nothing has written to it.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), count as usize) }
}

/// The first MiB, to which a PC's firmware may write. The page at 0x8000 is left: claim it to start
/// the other CPUs there.
const LOW_MEMORY: [(u64, u64); 2] = [(0, 0x8000), (0x9000, 0x10_0000)];

/// The map, less low memory, the kernel and its modules. The start info and the command line may lie
/// in usable RAM: copy what you need of them before `init`.
///
/// # Safety
///
/// `info` is the loader's, and the tables it points to are identity-mapped and intact.
pub unsafe fn regions(info: &StartInfo, kernel: PhysRange) -> impl Iterator<Item = Region> {
    let has_map = info.magic == 0x336e_c578 && info.version >= 1 && info.map_entries != 0;
    assert!(has_map, "no PVH memory map");
    // SAFETY: the loader put that table there, and nothing has written to it.
    let (map, modules): (&[Entry], &[Module]) =
        unsafe { (table(info.map, info.map_entries), table(info.modules, info.module_count)) };
    let modules = modules.iter().map(|module| PhysRange::at(module.start, module.size));
    map.iter()
        .map(|entry| {
            Region::new(PhysRange::at(entry.start, entry.size), RegionKind::from_e820(entry.kind))
        })
        .chain(modules.chain([kernel]).map(Region::reserved))
        .chain(LOW_MEMORY.map(|(start, end)| Region::reserved(PhysRange::new(start, end))))
}
