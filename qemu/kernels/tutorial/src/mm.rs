//! The frame allocator and the heap of a kernel in rCore's style, as `docs/migration.md` shows them.

use framewright::map::Region;
use framewright::{Config, Memory, PhysRange, Run};
// In a kernel of your own, `framewright::platform::RiscV64`.
use machine::Machine as RiscV64;

#[global_allocator]
pub static MEMORY: Memory<RiscV64> = Memory::new();

/// # Safety
///
/// The RAM from `ekernel` to `memory_end` is unused, and is identity-mapped for the kernel.
#[inline(never)]
pub unsafe fn init(ekernel: u64, memory_end: u64) {
    let mut map = [Region::usable(PhysRange::new(ekernel, memory_end))];
    // SAFETY: the usable RAM is unused and mapped one to one. `map` is on the boot stack, inside the image.
    unsafe { MEMORY.init(&mut map, Config::at_offset(0)) }.unwrap();
}

pub struct FrameTracker {
    pub ppn: usize,
    _owner: Run<'static, RiscV64>,
}

pub fn frame_alloc() -> Option<FrameTracker> {
    let frame = MEMORY.frames().request(1).zeroed().alloc().ok()?;
    Some(FrameTracker { ppn: frame.start().get() as usize >> 12, _owner: frame })
}
