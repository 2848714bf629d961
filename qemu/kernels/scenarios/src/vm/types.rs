//! Executable, uncached and write-combining memory. QEMU has no caches, so these read what the entries say.

use framewright::vm::VmError;
use framewright::{KIB, MIB, PhysRange};
use machine::paging::{levels, page_size, to_virt};
use machine::{cpu, fault};

use super::{SPACE, arch};
use crate::FRAMES;
use crate::scenario::{Scenario, with_space};

pub const SCENARIOS: &[Scenario] = with_space![
    vmalloc_code_runs_on_every_cpu_and_cannot_be_written,
    dma_memory_is_uncached_in_the_direct_map_until_it_is_freed,
    mmio_framebuffer_leaves_no_alias_of_another_type,
];

/// A function that returns `value`, which is below 128.
fn returning(value: u8) -> [u8; 8] {
    let value = u64::from(value);
    let words = match () {
        () if cfg!(target_arch = "aarch64") => 0xd65f_03c0_5280_0000 | value << 5,
        () if cfg!(target_arch = "riscv64") => 0x0000_8067_0000_0513 | value << 20,
        () => 0x0000_c300_0000_00b8 | value << 8,
    };
    words.to_le_bytes()
}

fn can_write(address: *mut u8) -> bool {
    // SAFETY: the scenario's own memory, past the code.
    unsafe { fault::try_write(address.addr() as u64 + 64, 0) }
}

fn vmalloc_code_runs_on_every_cpu_and_cannot_be_written() {
    let mut code = SPACE.code(8 * KIB).unwrap();
    let start = code.as_ptr().cast::<u8>().as_ptr();
    let alias = to_virt::<u8>(SPACE.translate(start.addr() as u64).unwrap());
    // SAFETY: it is called only while it holds such a function.
    let function = unsafe { core::mem::transmute::<*mut u8, extern "C" fn() -> u32>(start) };
    for value in [7, 42] {
        code.seal(0).unwrap();
        assert!(can_write(start) && can_write(alias));
        code.writable()[..8].copy_from_slice(&returning(value));
        code.seal(8).unwrap();
        cpu::on_all(|_| assert_eq!(function(), u32::from(value)));
        assert!(
            !can_write(start)
                && can_write(start.wrapping_add(4096))
                && code.writable().len() == 4096
        );
        // A Cortex-A72 cannot split a page of the direct map while it is in use, and no CPU a top-level entry.
        assert_eq!(can_write(alias), cfg!(target_arch = "aarch64") || levels() == 2);
    }
    assert_eq!(code.seal(9 * KIB), Err(VmError::BadSize));
    drop(code);
    assert!(arch::is_write_back(alias.addr() as u64));
}

fn dma_memory_is_uncached_in_the_direct_map_until_it_is_freed() {
    for size in [8 * KIB, 2 * MIB] {
        let buffer = FRAMES.request_page(size).alloc_dma().unwrap();
        let start = buffer.as_ptr().addr().get() as u64;
        let types = || {
            [start - 8, start, start + size.get() - 8, start + size.get()].map(arch::is_write_back)
        };
        match SPACE.uncached(buffer) {
            Ok(buffer) => {
                assert!(
                    types() == [true, false, false, true]
                        && can_write(buffer.as_ptr().cast().as_ptr())
                );
                assert!(cfg!(any(target_arch = "x86", target_arch = "x86_64")) || size == 2 * MIB);
            }
            Err(VmError::NotSupported) if cfg!(target_arch = "riscv64") => {}
            Err(error) if levels() == 2 => assert_eq!(error, VmError::InHugePage(page_size(1))),
            Err(error) => assert!(
                cfg!(target_arch = "aarch64")
                    && error == VmError::InHugePage(2 * MIB)
                    && size < 2 * MIB
            ),
        }
        assert_eq!(types(), [true; 4]);
    }
}

fn mmio_framebuffer_leaves_no_alias_of_another_type() {
    let ram = FRAMES.alloc().unwrap();
    // Nothing answers there, and nothing is asked.
    let pixels = PhysRange::at(0xe000_0000, 2 * MIB);
    // SAFETY: only the direct map has those addresses.
    let [refused, mapping] = [ram.range(), pixels].map(|it| unsafe { SPACE.map_framebuffer(it) });
    assert_eq!(refused.err(), Some(VmError::IsRam));
    let (mapping, alias) = (mapping.unwrap(), to_virt::<u8>(pixels.start()).addr() as u64);
    let views = [mapping.as_ptr().addr().get() as u64, alias, alias - 8];
    assert_eq!(views.map(arch::is_write_back), [false, false, true]);
}
