//! An architecture whose TLB this crate does not know.

use super::{Format, Mmu, Stale, Tlb, VirtAddr};
use crate::PhysAddr;
use crate::platform::{Cpus, SingleCore};

// SAFETY: a program that would flush through it does not compile. It is here because the default platform
// of a type must meet the type's bounds.
unsafe impl<C: Cpus, const FRAME_SIZE: usize> Tlb for SingleCore<C, FRAME_SIZE> {
    fn flush_here(_: Stale<'_>) {
        const { panic!("no TLB flush is known here: implement `Tlb` for a platform of your own") }
    }
}

// SAFETY: it knows no tables, so nothing is ever loaded or retyped. It is here for the same reason.
unsafe impl<C: Cpus, const FRAME_SIZE: usize> Mmu for SingleCore<C, FRAME_SIZE> {
    fn tables(_: VirtAddr) -> Option<(PhysAddr, Format)> {
        None
    }

    fn loaded() -> PhysAddr {
        PhysAddr::new(0)
    }

    unsafe fn load(_: PhysAddr, _: PhysAddr) {}

    unsafe fn sync_code(_: *const [u8]) -> bool {
        false
    }

    unsafe fn flush_cache(_: *const [u8]) -> bool {
        false
    }
}
